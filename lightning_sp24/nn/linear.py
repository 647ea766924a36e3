"""The sparse layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.backends import noise
from lightning_sp24.core.config import Fp8, LayerConfig, Target
from lightning_sp24.nn.state_dict import is_masking_state_dict
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import rule_for_algo, rule_for_pattern
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.store import is_transposed, oriented
from lightning_sp24.weights.watch import unwatched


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
        config = (owner := self.sp24).config
        if owner.rests or not (config.has_sparse_gemm or config.dense_fp8):
            output = F.linear(input, self.matrix, self.bias)
        elif input.is_nested:
            return forward_nested(self.forward, input)
        else:
            output = owner.linear(input, self.weight, self.bias, self.training)
        return output if owner.observer is None else owner.observer(input, output)

    @torch.no_grad()
    def prune_(self) -> None:
        """Zero the weights that the forward pass leaves out."""
        if self.sp24.masks_weight and not self.sp24.rests and not self.weight.is_meta:
            self.sp24.expose()
            self.sp24.zero_pruned_(self.matrix)

    def to_dense(self, masked: bool = True) -> nn.Module:
        """An independent layer of the original class, with the masked weight by default."""
        layer = copy.deepcopy(self)
        if masked:
            layer.prune_()
        return make_dense(layer)

    def extra_repr(self) -> str:
        config = self.sp24.config
        mode = f"gradient={config.gradient.value}" if config.enabled else "enabled=False"
        mode = f"gemms={config.sparse_backward}" if config.sparse_backward else mode
        own = f"2:4 {config.target}, {config.rule.name.lower()}, {mode}"
        own = own if config.target else "dense FP8"
        return ", ".join(filter(None, (super().extra_repr(), own)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.sp24.before_move()
        with unwatched():
            super()._apply(fn, recurse)
        self.sp24.after_move(self.weight.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        owner = self.sp24
        owner.conceal()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if owner.masks_weight and not keep_vars and not is_masking_state_dict(self):
            owner.check_unmasked_save(self.matrix.detach())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if prefix + "weight" in state_dict:
            self.sp24.before_load()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        self.sp24.conceal()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.sp24.configure(transposed=is_transposed(self))  # which older pickles lack

    def _start(self, config: LayerConfig) -> None:
        config = config._replace(transposed=is_transposed(self))
        self.sp24 = LayerState(config, Usage(self.weight.device))
        if config.weight_grad == "mvue":
            noise.restart(self.weight.device)


class _SparseLinear(SparseLayer, nn.Linear):
    dense_class = nn.Linear

    def __init__(self, config: LayerConfig, *args: Any) -> None:
        super().__init__(*args)
        self._start(config)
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
        construct: Callable[..., Self] = cls  # a subclass, with nn.Linear's arguments
        layer = construct(linear.in_features, linear.out_features, device="meta", **options)
        layer.weight, layer.bias = linear.weight, linear.bias
        layer._start(layer.sp24.config)
        return layer.train(linear.training)


class Sparse24Linear(_SparseLinear):
    """An `nn.Linear` that multiplies by its weight pruned to 2:4. The weight itself stays dense.

    Args:
        pattern: "transposable" puts the forward pass and the input gradient on sparse tensor
            cores. "rowwise" keeps more of the weight, and speeds up the forward pass only.
        gradient: "ste" gives the weight its whole gradient; "dense" and "sparse" mask it.
        weight_grad: "mvue" puts the weight gradient on sparse tensor cores too, from an unbiased
            estimate of the output gradient.
        fp8: Multiply in FP8; with "all", while switched off too. It needs a Hopper GPU.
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
        fp8: Fp8 = False,
        backend: str = "auto",
    ) -> None:
        rule = rule_for_pattern(pattern)
        config = LayerConfig.parse("weight", rule, gradient, backend, weight_grad, fp8)
        super().__init__(config, in_features, out_features, bias, device, dtype)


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
        config = LayerConfig.parse("activation", rule_for_algo(algo), gradient, backend)
        super().__init__(config, in_features, out_features, bias, device, dtype)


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


def make_sparse(module: Any, config: LayerConfig) -> None:
    """Change a layer's class in place, which keeps its parameters, hooks and every reference."""
    if not isinstance(module, SparseLayer):
        module.__class__ = _sparse_class(module.__class__, config.target)
    else:
        module.sp24.release()
        if not is_users_subclass(module):
            module.__class__ = _sparse_class(module.dense_class, config.target)  # type: ignore[arg-type]
    module._start(config)


def make_dense(layer: SparseLayer) -> nn.Module:
    """A user's subclass has no dense class to go back to, so it is only switched off."""
    layer.sp24.release()
    if is_users_subclass(layer):
        config = layer.sp24.config._replace(enabled=False, dense_fp8=False, sparse_backward="")
        layer.sp24 = LayerState(config, layer.sp24.usage)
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
def _sparse_class(dense_class: type, target: Target | None) -> type[SparseLayer]:
    if dense_class is nn.Linear and target:
        return Sparse24Linear if target == "weight" else Sparse24ActivationLinear

    def reduce(self: SparseLayer, protocol: int) -> tuple[object, ...]:
        # pickle cannot find a generated class by name.
        return _blank_layer, (dense_class, target), self.__getstate__()

    members = {"dense_class": dense_class, "__reduce_ex__": reduce, "__repr__": nn.Module.__repr__}
    prefix = {"weight": "Sparse24", "activation": "Sparse24Activation", None: "Fp8"}[target]
    return type(prefix + dense_class.__name__, (SparseLayer, dense_class), members)


def _blank_layer(dense_class: type, target: Target | None) -> SparseLayer:
    return object.__new__(_sparse_class(dense_class, target))
