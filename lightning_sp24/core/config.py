"""What a layer has been asked to do."""

from typing import Literal, NamedTuple, Self

from lightning_sp24 import backends
from lightning_sp24.errors import check_choice
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule

Target = Literal["weight", "activation"]
Fp8 = bool | Literal["all"]


class LayerConfig(NamedTuple):
    """Frozen and hashable: a change of phase swaps it whole. Pickles hold it by position."""

    target: Target | None
    """None for a layer that is never sparse, and was converted for `dense_fp8`."""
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
    dense_fp8: bool = False
    """Whether the layer multiplies in FP8 while it is not `enabled`, too."""
    shares_input: bool = False
    """Whether a sibling may be given the same input, as a query's key and value are."""
    sparse_backward: str = ""
    """The GEMMs that are sparse while it is not `enabled`, as a phase's `gemms` names them."""

    @property
    def has_sparse_gemm(self) -> bool:
        return self.enabled or bool(self.sparse_backward)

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
        """From a user's options."""
        mode, backend = GradientMode.parse(gradient), backends.parse(backend)
        check_choice("weight_grad", weight_grad, ("exact", "mvue"))
        if not isinstance(fp8, bool) and fp8 != "all":
            raise ValueError(f"`fp8` must be True or False, or 'all', not {fp8!r}.")
        if fp8 or weight_grad == "mvue":
            option = f"fp8={fp8!r}" if fp8 else "weight_grad='mvue'"
            if backend == "cusparselt":
                raise ValueError(f"{option} needs our own kernels. Use backend='auto' or 'native'.")
            if target == "activation":
                raise ValueError(
                    f"{option} applies to sparse weights only. Map `layers` to 'weight', or "
                    "remove it."
                )
        return cls(target, rule, mode, backend, weight_grad, bool(fp8), dense_fp8=fp8 == "all")
