"""Which operand of each of a layer's three GEMMs is 2:4, by which method, in which precision."""

from typing import Final, Literal, NamedTuple

from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule

Role = Literal["input", "weight", "gradient"]
"""The matrices that the GEMMs multiply. The gradient is that of the layer's output."""

MVUE: Final = "mvue"
Method = Rule | Literal["mvue"]
"""A rule that keeps the best entries, or the unbiased estimate that samples them."""


class Gemm(NamedTuple):
    """One GEMM. Its `sparse` operand is pruned along the axis that the GEMM sums over."""

    sparse: Role | None = None
    method: Method | None = None
    fp8: bool = False

    def top_of(self, role: Role) -> "Gemm":
        """The same, on the two largest magnitudes of each four in that operand."""
        return Gemm(role, Rule.ROWWISE_ABS, self.fp8)


class Gemms(NamedTuple):
    """A layer's GEMMs. What forward prunes, by a rule, is part of the model: backward multiplies by
    the same pruned matrix. What only a backward GEMM prunes changes nothing but its own result.
    """

    forward: Gemm = Gemm()
    """Input times weight."""
    dgrad: Gemm = Gemm()
    """Gradient times weight."""
    wgrad: Gemm = Gemm()
    """Gradient times input."""
    gradient: GradientMode = GradientMode.STE
    """What flows back to the entries that forward prunes."""
    training_only: bool = False
    """Whether all this only makes training faster, and the model is the plain dense one."""
    only_for_speed: bool = False
    """Whether the sparse GEMMs that the model does not need give way where they are no faster."""

    @property
    def masks_weight(self) -> bool:
        return self.forward.sparse == "weight"

    @property
    def is_sparse(self) -> bool:
        """Whether any of the GEMMs has a 2:4 operand."""
        return bool(self.forward.sparse or self.dgrad.sparse or self.wgrad.sparse)

    @property
    def has_fp8(self) -> bool:
        return self.forward.fp8 or self.dgrad.fp8 or self.wgrad.fp8

    def masks_gradient_of(self, role: Role) -> bool:
        return self.forward.sparse == role and self.gradient != GradientMode.STE

    def in_16_bits(self) -> "Gemms":
        forward, dgrad, wgrad = (Gemm(gemm.sparse, gemm.method) for gemm in self[:3])
        return Gemms(forward, dgrad, wgrad, *self[3:])

    def on_dense_kernels(self) -> "Gemms":
        """The same model, without the approximations that only sparse or FP8 kernels repay."""
        if self.training_only:
            return Gemms(training_only=True)
        return Gemms(Gemm(self.forward.sparse, self.forward.method), gradient=self.gradient)


DENSE: Final = Gemms()
