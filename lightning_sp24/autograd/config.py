"""What a layer has been asked to do."""

from typing import Literal, NamedTuple, Self

from lightning_sp24 import backends
from lightning_sp24.errors import check_choice
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule

Target = Literal["weight", "activation"]


class LayerConfig(NamedTuple):
    """Frozen and hashable: a change of phase swaps it whole. Pickles hold it by position."""

    target: Target
    rule: Rule
    gradient: GradientMode
    backend: str
    weight_grad: str = "exact"
    fp8: bool = False
    enabled: bool = True
    transposed: bool = False
    """Whether the weight is stored as [in, out]."""
    repacks: bool = False
    """Whether backward packs again. A sharded model's packed copies would be a quarter of it."""

    @classmethod
    def parse(
        cls,
        target: Target,
        rule: Rule,
        gradient: str,
        backend: str,
        weight_grad: str = "exact",
        fp8: bool = False,
    ) -> Self:
        """From a user's options."""
        mode, backend = GradientMode.parse(gradient), backends.parse(backend)
        check_choice("weight_grad", weight_grad, ("exact", "mvue"))
        if not isinstance(fp8, bool):
            raise ValueError(f"`fp8` must be True or False, not {fp8!r}.")
        if fp8 or weight_grad == "mvue":
            option = "fp8=True" if fp8 else "weight_grad='mvue'"
            if backend == "cusparselt":
                raise ValueError(f"{option} needs our own kernels. Use backend='auto' or 'native'.")
            if target == "activation":
                raise ValueError(
                    f"{option} applies to sparse weights only. Map `layers` to 'weight', or "
                    "remove it."
                )
        return cls(target, rule, mode, backend, weight_grad, fp8)
