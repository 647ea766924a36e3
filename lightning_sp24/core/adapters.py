"""A LoRA adapter of rank R is six thin GEMMs beside its layer's three, which `linear.py` shows:

    forward   h  = x (sA)^T   [T, I] by [R, I]      y  += h B^T   [T, R] by [O, R]
    dgrad     dh = g (sB)     [T, O] by [R, O]      dx += dh A    [T, R] by [I, R]
    wgrad     dA = dh^T x     [R, T] by [I, T]      dB  = g^T h   [O, T] by [R, T]

All are dense, in the layer's dtype, and wgrad computes h again. The casts of A and B apply the
scaling s. Dropout zeroes entries of x, and the same entries of what is added to dx.

A frozen weight in FP8 is cast for each of its GEMMs anyway. There the cast adds s B A to it, so
that those GEMMs apply the adapter too, and no pass over y or dx is left.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS, kernels
from lightning_sp24.backends.base import Activating, Forms, LowRank
from lightning_sp24.core.operands import required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import Adapter


class Adapters:
    """A block's adapters in one pass. Each method runs those of the layer at `index`, if any."""

    def __init__(self, plan: Plan, adapters: Sequence[Adapter]) -> None:
        self._backend, self._dtype = BACKENDS[plan.layers[0].backend], plan.layers[0].dtype
        self._plan, self._adapters, self._dh = plan, adapters, dict[int, Tensor]()
        self.gradients: list[Tensor | None] = [None] * (4 * len(adapters))

    def update(self, index: int) -> LowRank | None:
        """What the cast of the layer's weight has to add."""
        return LowRank(*self._beside(index)[0][1][:3]) if index in self._plan.merged else None

    def forward(self, index: int, x: Tensor | None, y: Tensor) -> None:
        for _, (a, b, scale, kept) in () if index in self._plan.merged else self._beside(index):
            a, b = self._backend.dequantize(a, scale, self._dtype), b.to(self._dtype)
            self._backend.add_matmul_(y, self._matmul(self._drop(required(x), kept), a), b)

    def dgrad(self, index: int, grad: Tensor | None, dx: Tensor | None) -> Tensor | None:
        """Give dx with the adapters' terms. It may be overwritten, and is None if not needed."""
        for place, (a, b, scale, kept) in self._beside(index):
            b = self._backend.dequantize(b, scale, self._dtype)
            dh = self._dh[place] = self._matmul(required(grad), b.t())
            if dx is None or index in self._plan.merged:
                continue
            if kept is None:
                self._backend.add_matmul_(dx, dh, a.to(self._dtype).t())
            else:
                term = self._drop(self._matmul(dh, a.to(self._dtype).t()), kept)
                dx = self._backend.add(dx, term, self._dtype)
        return dx

    def wgrad(self, index: int, grad: Tensor | None, x: Tensor | None) -> None:
        """Fill in the `gradients` of the first two fields of each `Adapter`, after `dgrad`."""
        dtype = self._plan.adapter_grad
        for place, (a, _, scale, kept) in self._beside(index) if dtype else ():
            dropped = self._drop(required(x), kept)
            h = self._matmul(dropped, self._backend.dequantize(a, scale, self._dtype))
            self.gradients[4 * place] = self._matmul(self._dh[place].t(), dropped.t(), dtype)
            self.gradients[4 * place + 1] = self._matmul(required(grad).t(), h.t(), dtype)

    def _beside(self, index: int) -> list[tuple[int, Adapter]]:
        return [pair for pair in enumerate(self._adapters) if self._plan.adapted[pair[0]] == index]

    def _drop(self, matrix: Tensor, kept: Tensor | None) -> Tensor:
        """The product of the two, which is what the activation kernel gives for a ReLU gate."""
        matrix = self._plan.layers[0].input.matrix(matrix)
        if kept is None:
            return matrix
        factor, gate = kernels.aligned_lines(matrix.contiguous())[0], Activating(Activation.RELU)
        return required(self._backend.activate(gate, kept, factor, Forms(plain=True))[0].plain)

    def _matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._backend.dense_matmul(left, right, None, None, dtype or self._dtype)
