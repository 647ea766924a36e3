"""How a layer computes its three products."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Products:
    weight_grad: str = "exact"
    fp8: bool = False
