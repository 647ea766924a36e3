"""A user's options for a layer, and the GEMMs that they ask for."""

from typing import Literal, NamedTuple, Self

from lightning_sp24 import backends
from lightning_sp24.core.gemms import MVUE, Gemm, Gemms
from lightning_sp24.errors import check_choice
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule

Target = Literal["weight", "activation"]
Fp8 = bool | Literal["all"]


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
            if target == "activation":
                raise ValueError(
                    f"{option} applies to sparse weights only. Map `layers` to 'weight', or "
                    "remove it."
                )
        return cls(target, rule, mode, backend, weight_grad, fp8)

    def gemms(
        self, enabled: bool = True, named: str | None = None, gradient: str | None = None
    ) -> Gemms:
        """The layer's GEMMs in a `Phase` that has these `enabled`, `gemms` and `gradient`."""
        if named is None:
            named = "forward+dgrad+wgrad" if self.weight_grad == MVUE else "forward+dgrad"
        sparse = named.split("+") if enabled and self.target else []
        fp8 = self.fp8 == "all" or bool(self.fp8 and sparse)
        dense = Gemm(fp8=fp8)
        wgrad = Gemm("gradient", MVUE, fp8) if "wgrad" in sparse else dense
        if "forward" not in sparse:
            # No other GEMM shares this mask, so it need not be transposable.
            dgrad = Gemm("weight", Rule.ROWWISE_ABS, fp8) if "dgrad" in sparse else dense
            return Gemms(dense, dgrad, wgrad)

        forward = Gemm("weight" if self.target == "weight" else "input", self.rule, fp8)
        # The transpose of a row-wise mask is not 2:4, so its GEMM unpacks the matrix.
        transposed = forward if self.rule.transposable else Gemm()
        mode = GradientMode(gradient or self.gradient)
        if self.target == "weight":
            return Gemms(forward, transposed, wgrad, mode)
        return Gemms(forward, dense, transposed, mode)
