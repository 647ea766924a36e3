"""How a layer computes its three products."""

from dataclasses import dataclass

from lightning_sp24.errors import check_choice


@dataclass(frozen=True)
class Products:
    weight_grad: str = "exact"
    fp8: bool = False

    def __post_init__(self) -> None:
        check_choice("weight_grad", self.weight_grad, ("exact", "mvue"))
        if not isinstance(self.fp8, bool):
            raise ValueError(f"`fp8` must be True or False, not {self.fp8!r}.")

    @property
    def estimates(self) -> bool:
        return self.weight_grad == "mvue"

    def check(self, backend: str, has_activation_layers: bool = False) -> None:
        if not (self.estimates or self.fp8):
            return
        option = "fp8=True" if self.fp8 else "weight_grad='mvue'"
        if backend == "cusparselt":
            raise ValueError(f"{option} needs our own kernels. Use backend='auto' or 'native'.")
        if has_activation_layers:
            raise ValueError(
                f"{option} applies to sparse weights only. Map `layers` to 'weight', or remove it."
            )
