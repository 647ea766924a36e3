"""The sparse layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.backends import noise
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn.functions import (
    FP8_FORWARD,
    ActivationSparseLinear,
    Call,
    Fp8SparseLinear,
    WeightSparseLinear,
)
from lightning_sp24.nn.products import Products
from lightning_sp24.nn.state import LayerState, Target
from lightning_sp24.rules import rule_for_algo, rule_for_pattern
from lightning_sp24.tensor import Sparse24Tensor


class SparseLayer(nn.Module):
    """Mixed in ahead of a dense layer's class. It adds no parameter and no buffer."""

    dense_class: ClassVar[type[nn.Module]]
    weight: Tensor
    bias: nn.Parameter
    sp24: LayerState

    @property
    def matrix(self) -> Tensor:
        """The weight as [out, in], the orientation of every mask."""
        return self.oriented(self.weight)

    def oriented(self, like_weight: Tensor) -> Tensor:
        return oriented(self, like_weight)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.matrix
        if not self.sp24.enabled:
            output, observer = F.linear(input, weight, self.bias), self.sp24.observer
            return output if observer is None else observer(input, output)
        if input.is_nested:
            return forward_nested(self.forward, input)

        dtype = _check_call(input, weight, self.bias)
        product = self._sparse_weight if self.sp24.target == "weight" else self._sparse_activation
        if input.dim() == 2:
            return product(input, weight, dtype)
        rows = input.flatten(0, -2) if input.dim() > 2 else input.unsqueeze(0)
        return product(rows, weight, dtype).view(*input.shape[:-1], weight.shape[0])

    def _sparse_weight(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        state = self.sp24
        products = state.products
        outputs = x.shape[0] * min(weight.shape)
        backend = backends.for_layer(state.backend, weight, dtype, outputs, products.fp8)
        # Dense kernels would gain nothing from an estimate or from rounding to FP8.
        fp8, estimates = (
            (False, False) if backend == "dense" else (products.fp8, products.estimates)
        )
        # Reentrant checkpointing runs without gradients first, then again with them.
        expects_backward = x.requires_grad or (state.caches and self.training)
        columns = state.rule.transposable and expects_backward and not state.repacks_in_backward
        packed = state.pack(weight, FP8_FORWARD if fp8 else dtype, backend, columns)

        drops_cache = ops.is_eager(weight) and state.drops_cache_in_backward
        call = Call(
            backend,
            dtype,
            masks_gradient=state.gradient is not GradientMode.STE,
            transposable=state.rule.transposable,
            estimates=estimates,
            repacks=state.repacks_in_backward,
            after_backward=state.drop_cache if drops_cache else None,
        )
        function = Fp8SparseLinear if fp8 else WeightSparseLinear
        return function.apply(x.to(dtype), weight, self.bias, packed, call)

    def _sparse_activation(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        state = self.sp24
        backend = backends.for_layer(state.backend, x, dtype, x.shape[0] * weight.shape[0])
        columns = state.rule.transposable and weight.requires_grad and torch.is_grad_enabled()
        packed = ops.sparsify(x, dtype, state.rule, backend, columns=columns, usage=state.usage)
        call = Call(backend, dtype, state.gradient is not GradientMode.STE, transposable=columns)
        return ActivationSparseLinear.apply(x, weight, self.bias, packed, call)

    @torch.no_grad()
    def prune_(self) -> None:
        """Zero the weights that the forward pass leaves out."""
        state = self.sp24
        if state.enabled and state.target == "weight" and not self.weight.is_meta:
            mask = state.mask
            if mask is None:
                mask = ops.select_mask(self.matrix, state.rule, state.backend)
            ops.apply_mask_(self.matrix, mask.to(self.weight.device), state.backend)

    def to_dense(self, masked: bool = True) -> nn.Module:
        """An independent layer of the original class, with the masked weight by default."""
        layer = copy.deepcopy(self)
        if masked:
            layer.prune_()
        return make_dense(layer)

    def extra_repr(self) -> str:
        state = self.sp24
        mode = f"gradient={state.gradient.value}" if state.enabled else "enabled=False"
        own = f"2:4 {state.target}, {state.rule.name.lower()}, {mode}"
        return ", ".join(filter(None, (super().extra_repr(), own)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.sp24.follow(self.weight.device)
        if self.sp24.products.estimates:
            noise.key(self.weight.device)  # now, as it must not be created inside a CUDA graph
        return self

    def use_products(self, products: Products) -> None:
        self.sp24.products = products
        if products.estimates:
            noise.restart(self.weight.device)


class _SparseLinear(SparseLayer, nn.Linear):
    dense_class = nn.Linear

    def _start(self, state: LayerState) -> None:
        self.sp24 = state
        self.register_forward_pre_hook(keep_forward_called)

    @classmethod
    def from_dense(cls, linear: nn.Linear, **options: Any) -> Self:
        """A new layer that shares `linear`'s parameters. `options` are the constructor's."""
        if type(linear) is not nn.Linear:
            raise TypeError(
                f"from_dense takes a plain nn.Linear, and would discard the behaviour of a "
                f"{type(linear).__name__}. Use convert() for the other layers that it supports."
            )
        if inherited := sorted(options.keys() & {"bias", "device", "dtype"}):
            raise TypeError(
                f"from_dense shares the layer's parameters, so it takes no {inherited}."
            )
        if any(hooks for name, hooks in vars(linear).items() if name.endswith("_hooks")):
            raise ValueError("A new layer would lose this one's hooks. convert(layer) keeps them.")
        layer = cls(linear.in_features, linear.out_features, device="meta", **options)
        layer.weight, layer.bias = linear.weight, linear.bias
        layer.sp24.follow(linear.weight.device)
        layer.use_products(layer.sp24.products)
        return layer.train(linear.training)


class Sparse24Linear(_SparseLinear):
    """An `nn.Linear` that multiplies by its weight pruned to 2:4. The weight itself stays dense.

    Args:
        pattern: "transposable" puts the forward pass and the input gradient on sparse tensor
            cores. "rowwise" keeps more of the weight, and speeds up the forward pass only.
        gradient: "ste" gives the weight its whole gradient; "dense" and "sparse" mask it.
        weight_grad: "mvue" puts the weight gradient on sparse tensor cores too, from an unbiased
            estimate of the output gradient.
        fp8: Multiply in FP8. It needs a Hopper GPU.
        backend: "auto", or one to force.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: str = "transposable",
        gradient: str = "ste",
        weight_grad: str = "exact",
        fp8: bool = False,
        backend: str = "auto",
    ) -> None:
        options = rule_for_pattern(pattern), GradientMode.parse(gradient), backends.parse(backend)
        products = Products(weight_grad, fp8)
        products.check(backend)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._start(LayerState("weight", *options, self.weight.device))
        self.use_products(products)


class Sparse24ActivationLinear(_SparseLinear):
    """An `nn.Linear` that prunes its input to 2:4.

    Args:
        algo: The default prunes each token by itself. A transposable rule speeds up the weight
            gradient too, but couples four neighbouring tokens, across the samples of a batch and,
            unless it is "causal1122", backward in time.
        gradient: "ste" gives the input its whole gradient; "dense" and "sparse" mask it.
        backend: "auto", or one to force.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algo: str = "largest_abs_notranspose",
        gradient: str = "ste",
        backend: str = "auto",
    ) -> None:
        options = rule_for_algo(algo), GradientMode.parse(gradient), backends.parse(backend)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._start(LayerState("activation", *options, self.weight.device))


def oriented(layer: nn.Module, like_weight: Tensor) -> Tensor:
    """Turns a tensor from the stored orientation of `layer`'s weight to [out, in], and back."""
    return like_weight if isinstance(layer, nn.Linear) else like_weight.t()


def forward_nested(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """nn.TransformerEncoder nests a padded batch when it evaluates."""
    if input.layout == torch.jagged:
        jagged: Any = input
        return torch.nested.nested_tensor_from_jagged(
            forward(jagged.values()), jagged.offsets(), jagged.lengths()
        )
    parts = input.unbind()
    joined = forward(torch.cat(parts))
    return torch.nested.as_nested_tensor(list(joined.split([len(part) for part in parts])))


def make_sparse(module: nn.Module, state: LayerState) -> SparseLayer:
    """Change a layer's class in place, which keeps its parameters, hooks and every reference."""
    if not isinstance(module, SparseLayer):
        module.__class__ = _sparse_class(type(module), state.target)  # type: ignore[arg-type]
    elif not is_users_subclass(module):
        module.__class__ = _sparse_class(module.dense_class, state.target)  # type: ignore[arg-type]
    assert isinstance(module, SparseLayer)
    module.sp24 = state
    return module


def make_dense(layer: SparseLayer) -> nn.Module:
    """A user's subclass has no dense class to go back to, so it is only switched off."""
    if is_users_subclass(layer):
        layer.sp24.enabled = False
        return layer
    del layer.sp24
    module: nn.Module = layer
    module.__class__ = layer.dense_class
    allow_fused_evaluation(module)
    return module


def is_users_subclass(layer: SparseLayer) -> bool:
    return not type(layer).__module__.startswith("lightning_sp24.")


def keep_forward_called(module: nn.Module, args: tuple[object, ...]) -> None:
    """A pre-hook whose presence turns off nn.TransformerEncoderLayer's fused evaluation path,
    which reads the dense weights directly.
    """


def allow_fused_evaluation(module: nn.Module) -> None:
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is keep_forward_called:
            del module._forward_pre_hooks[key]


@functools.cache
def _sparse_class(dense_class: type, target: Target) -> type[SparseLayer]:
    if dense_class is nn.Linear:
        return Sparse24Linear if target == "weight" else Sparse24ActivationLinear

    def reduce(self: SparseLayer, protocol: int) -> tuple[object, ...]:
        # pickle cannot find a generated class by name.
        return _blank_layer, (dense_class, target), self.__getstate__()

    members = {"dense_class": dense_class, "__reduce_ex__": reduce, "__repr__": nn.Module.__repr__}
    name = f"Sparse24{'Activation' * (target == 'activation')}{dense_class.__name__}"
    return type(name, (SparseLayer, dense_class), members)


def _blank_layer(dense_class: type, target: Target) -> SparseLayer:
    return object.__new__(_sparse_class(dense_class, target))


def _check_call(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype of the product. The kernels take raw pointers, so nothing else would check this."""
    if isinstance(x, Sparse24Tensor):
        raise TypeError(
            "A 2:4 layer takes a dense input, as tensor cores take only one sparse operand. Call "
            ".to_dense() on it, or give it to an ordinary nn.Linear."
        )
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"A layer with {weight.shape[1]} input features got an input of shape {tuple(x.shape)}."
        )
    if x.device != weight.device:
        raise RuntimeError(f"The input is on {x.device}, but the weight is on {weight.device}.")
    if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
        raise RuntimeError(
            f"A {tuple(bias.shape)} bias on {bias.device} does not fit a {tuple(weight.shape)} "
            f"weight on {weight.device}."
        )
    dtype = ops.autocast_dtype(weight)
    if ops.autocast_dtype(x) != dtype or (bias is not None and ops.autocast_dtype(bias) != dtype):
        raise RuntimeError(
            f"The input ({x.dtype}), the weight ({weight.dtype}) and any bias need one dtype. "
            "Cast them, or use autocast."
        )
    return dtype
