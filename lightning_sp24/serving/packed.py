"""The layer that holds only the packed form of a 2:4 weight."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import masks, ops
from lightning_sp24.conversion.subclasses import ignores_bias
from lightning_sp24.errors import warn
from lightning_sp24.nn.linear import allow_fused_evaluation, forward_nested, mixed_class
from lightning_sp24.nn.packed_base import PackedMatrix
from lightning_sp24.serving import packed_gemm
from lightning_sp24.weights.store import is_transposed, oriented

DTYPES = (torch.bfloat16, torch.float16)


class PackedLayer(PackedMatrix):
    """Mixed in ahead of a dense layer's class, in place of its weight.

    The layout of `packed` is private to the kernels, so whatever is saved holds the dense weight.
    """

    dense_class: ClassVar[type[nn.Module]]
    packed: Tensor
    packed_scales: Tensor | None
    """In FP8, each output's scale."""
    bias: nn.Parameter | None
    matrix_shape: tuple[int, int]
    """The numbers of outputs and inputs."""
    weight_dtype: torch.dtype
    weight_requires_grad: bool
    """Whether the weight that unpacking gives back is trained."""
    ignores_bias = False
    joint: Any = None
    """The `JointLayers` that it is one of, if any. A copy or a pickle is on its own."""

    @property
    def weight(self) -> Tensor:
        """A tensor without values, for code that asks for the dtype, device or shape."""
        shape = self.matrix_shape[::-1] if is_transposed(self) else self.matrix_shape
        return _AbsentWeight(shape, self.weight_dtype, self.packed)

    @property
    def is_fp8(self) -> bool:
        return self.packed_scales is not None

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return forward_nested(self.forward, input)
        if (joint := self.joint) is not None and joint.is_open and joint.takes(input):
            return joint.result_of(self, input)
        # Decoding is CPU-bound, and nn.Module's own look-up costs a microsecond each time.
        held: Any = self._buffers
        rows, bias = self.matrix_shape[0], None if self.ignores_bias else self._parameters["bias"]
        x = self.checked(input, rows, bias)
        return packed_gemm.linear(x, held["packed"], held["packed_scales"], rows, bias)

    def checked(self, input: Tensor, rows: int, bias: Tensor | None) -> Tensor:
        """The input in the weight's dtype. Raises unless it fits, and so does a bias of `rows`."""
        storage: Any = self._buffers["packed"]
        cols, shape, device = self.matrix_shape[1], input.shape, storage.device
        if not shape or shape[-1] != cols:
            raise RuntimeError(
                f"A layer with {cols} input features got an input of shape {tuple(shape)}."
            )
        if input.device != device:
            raise RuntimeError(f"The input is on {input.device}, but the weight is on {device}.")
        if bias is not None and (bias.shape != (rows,) or bias.device != device):
            raise RuntimeError(
                f"A {tuple(bias.shape)} bias on {bias.device} does not fit a layer with {rows} "
                f"outputs on {device}."
            )
        check_dtype(input, dtype := self.weight_dtype)
        return input if input.dtype == dtype else input.to(dtype)

    def extra_repr(self) -> str:
        kind = f"2:4 packed{' in FP8' * self.is_fp8}, {self.weight_dtype}"
        return ", ".join(filter(None, (super().extra_repr(), kind)))

    def _matrix(self) -> Tensor:
        held = self.packed, self.packed_scales
        return packed_gemm.unpack_blocks(*held, *self.matrix_shape, self.weight_dtype)

    def _hold(self, storage: Tensor, scales: Tensor | None) -> None:
        self.register_buffer("packed", storage, persistent=False)
        self.register_buffer("packed_scales", scales, persistent=False)

    def dense_weight(self) -> Tensor:
        return oriented(self, self._matrix()).contiguous()

    def unpack(self) -> None:
        with torch.inference_mode(False):  # so that the weight can be trained
            weight = nn.Parameter(self.dense_weight(), self.weight_requires_grad)
        del self.packed, self.packed_scales
        del self.matrix_shape, self.weight_dtype, self.weight_requires_grad
        vars(self).pop("ignores_bias", None)
        # The weight comes first, as an optimizer's saved state goes by position.
        self._parameters = {"weight": weight, **self._parameters}
        self.__class__ = self.dense_class  # type: ignore[assignment]
        allow_fused_evaluation(self)
        if (joint := vars(self).pop("joint", None)) is not None:
            joint.lay_out()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        storage, scales = self.packed, self.packed_scales
        target = fn(storage.new_empty(0, dtype=self.weight_dtype))
        if target.dtype not in DTYPES:
            warn(
                f"Only bf16 and fp16 can be packed, so the cast to {target.dtype} has made the "
                "packed layers dense again."
            )
            self.unpack()
            return self._apply(fn, recurse)
        if target.dtype != self.weight_dtype:
            storage, scales = packed_gemm.pack(self._matrix().to(target.dtype), self.is_fp8)
            self._hold(storage, scales)
            self.weight_dtype = target.dtype
        super()._apply(fn, recurse)
        if self.packed.dtype != storage.dtype:  # Module.type() casts even integers
            device = target.device
            self._hold(storage.to(device), None if scales is None else scales.to(device))
        if self.joint is not None:
            self.joint.lay_out()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # On the CPU, because the dense weights together may not fit where the packed ones do.
        weight = self.dense_weight()
        destination[prefix + "weight"] = weight if weight.is_meta else weight.cpu()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        local_metadata, _, missing_keys, _, error_msgs = args
        key, others = prefix + "weight", dict(state_dict)
        weight, shape = others.pop(key, None), tuple(self.weight.shape)
        if weight is None:
            missing_keys.append(key)
        elif weight.shape != shape:
            error_msgs.append(f"{key} has shape {tuple(weight.shape)}, but the layer has {shape}.")
        else:
            assigns = local_metadata.get("assign_to_params_buffers", False)
            device = weight.device if assigns else self.packed.device
            matrix = oriented(self, weight.detach()).to(device, self.weight_dtype)
            if not (matrix.is_meta or masks.is_24(matrix)):
                error_msgs.append(
                    f"{key} is not 2:4, and its layer is packed. Call restore(model) first."
                )
            elif assigns:
                self._hold(*packed_gemm.pack(matrix, self.is_fp8))
                if self.joint is not None:
                    self.joint.lay_out()
            else:  # in place, for captured CUDA graphs
                storage, scales = packed_gemm.pack(matrix, self.is_fp8)
                self.packed.copy_(storage)
                if self.packed_scales is not None and scales is not None:
                    self.packed_scales.copy_(scales)
        super()._load_from_state_dict(others, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state["_buffers"] = self._buffers | {"packed": self._matrix()}
        return _blank_layer, (self.dense_class,), state

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "joint"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(*packed_gemm.pack(self.packed, self._buffers.get("packed_scales") is not None))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedLayer":
        """Copy it packed: pickling would hold every dense weight until the model is copied."""
        clone = memo[id(self)] = _blank_layer(self.dense_class)
        vars(clone).update(copy.deepcopy(self.__getstate__(), memo))
        return clone


def check_dtype(input: Tensor, dtype: torch.dtype) -> None:
    if (wanted := ops.autocast_dtype(input)) != dtype:
        raise RuntimeError(
            f"The weight is packed in {dtype}, but the input, or autocast, asks for {wanted}. "
            "Give them and the model one 16-bit dtype."
        )


def make_packed(layer: Any, fp8: bool) -> PackedLayer:
    """Change a dense layer's class in place, which keeps its bias, hooks and every reference."""
    matrix = oriented(layer, layer.weight).detach()
    PackedLayer._hold(layer, *packed_gemm.pack(matrix, fp8))
    layer.ignores_bias = ignores_bias(layer)
    layer.matrix_shape = tuple(matrix.shape)
    layer.weight_dtype, layer.weight_requires_grad = matrix.dtype, layer.weight.requires_grad
    del layer.weight
    layer.__class__ = mixed_class(layer.__class__, PackedLayer, "Packed")
    return layer


def _blank_layer(dense_class: type) -> PackedLayer:
    return object.__new__(mixed_class(dense_class, PackedLayer, "Packed"))


class _AbsentWeight(Tensor):
    """Has a dtype, a device and a shape. Values would be slow to read, and writes to them lost."""

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, storage: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=storage.device)

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, storage: Tensor) -> None:
        self.packed = storage  # torch.compile traces a subclass only around a real tensor

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["packed"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *layout: Any) -> Tensor:
        return _AbsentWeight(layout[0], dtype, inner["packed"])

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "A packed layer has no dense weight to read or write. Call restore(model) first, or "
            "leave the layer out with pack_for_inference(model, exclude=...)."
        )

    data = property(__torch_dispatch__.__func__, __torch_dispatch__.__func__)  # type: ignore[assignment, attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed 2:4 weight: {tuple(self.shape)}, {self.dtype}, {self.device}>"
