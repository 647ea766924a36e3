"""A user's options for a layer, and the GEMMs that they ask for."""

from typing import Literal, NamedTuple, Self

from lightning_sp24 import backends
from lightning_sp24.core.gemms import MVUE, Gemm, Gemms
from lightning_sp24.errors import check_choice
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule

Target = Literal["weight", "activation"]
Fp8 = bool | Literal["all"]
TRAINING_ONLY = ("auto+wgrad", "auto", "none")
"""The `gemms` of a phase in which the model is the plain dense one."""
UNDER_ROWWISE_MASK = ("forward+auto+wgrad", "forward+auto")
"""The `gemms` that add those sparse backward GEMMs to a row-wise mask, which gives none itself."""


class LayerConfig(NamedTuple):
    target: Target | None
    """None for a layer that is never sparse, and was converted for fp8="all"."""
    rule: Rule
    gradient: GradientMode
    backend: str
    weight_grad: str = "exact"
    fp8: Fp8 = False
    casts_weight: bool = False
    """Whether the layer is of a subclass that multiplies in its input's dtype."""
    ignores_bias: bool = False
    """Whether the layer is of a subclass that has a bias, and does not add it."""

    @classmethod
    def parse(
        cls,
        target: Target | None,
        rule: Rule,
        gradient: str,
        backend: str,
        weight_grad: str = "exact",
        fp8: Fp8 = False,
    ) -> Self:
        mode, backend = GradientMode.parse(gradient), backends.parse(backend)
        check_choice("weight_grad", weight_grad, ("exact", MVUE))
        if not isinstance(fp8, bool) and fp8 != "all":
            raise ValueError(f"`fp8` must be True or False, or 'all', not {fp8!r}.")
        if fp8 or weight_grad == MVUE:
            option = f"fp8={fp8!r}" if fp8 else "weight_grad='mvue'"
            if backend == "cusparselt":
                raise ValueError(f"{option} needs our own kernels. Use backend='auto' or 'native'.")
            if fp8 and rule not in (Rule.OPTIMAL, Rule.ROWWISE_ABS):
                raise ValueError(f"{option} needs the default `algo`, or 'optimal'.")
        return cls(target, rule, mode, backend, weight_grad, fp8)

    def gemms(
        self,
        enabled: bool = True,
        named: str | None = None,
        gradient: str | None = None,
        opens_mlp: bool = False,
    ) -> Gemms:
        """The layer's GEMMs in a `Phase` that has these `enabled`, `gemms` and `gradient`.

        A layer that `opens_mlp` feeds an activation, so its output's gradient may be nearly sparse.
        """
        is_rowwise = self.target == "weight" and not self.rule.transposable
        if named in UNDER_ROWWISE_MASK and not is_rowwise:
            named = None
        if named is None or (self.target, named) == ("activation", "auto"):
            named = "forward+dgrad+wgrad" if self.weight_grad == MVUE else "forward+dgrad"
        sparse = named.split("+") if enabled and self.target else []
        fp8 = self.fp8 == "all" or bool(self.fp8 and sparse)
        dense = Gemm(fp8=fp8)
        wgrad = Gemm("gradient", MVUE, fp8) if "wgrad" in sparse else dense
        dgrad = dense.top_of("gradient") if opens_mlp and "auto" in sparse else dense
        if enabled and named in TRAINING_ONLY:
            return Gemms(dense, dgrad, wgrad, training_only=True, only_for_speed=True)
        if "forward" not in sparse:
            # No other GEMM shares this mask, so it need not be transposable.
            dgrad = Gemm("weight", Rule.ROWWISE_ABS, fp8) if "dgrad" in sparse else dense
            return Gemms(dense, dgrad, wgrad)

        forward = Gemm("weight" if self.target == "weight" else "input", self.rule, fp8)
        mode = GradientMode(gradient or self.gradient)
        if "auto" in sparse:
            return Gemms(forward, dgrad, wgrad, mode, only_for_speed=True)
        if self.target == "weight":
            # The transpose of a row-wise mask is not 2:4, so its GEMM unpacks the matrix.
            return Gemms(forward, forward if self.rule.transposable else Gemm(), wgrad, mode)
        return Gemms(forward, dense, forward if self.rule.transposable else wgrad, mode)
