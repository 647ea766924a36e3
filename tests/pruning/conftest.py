import pytest

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import basis
from lightning_sp24.pruning.solve import basis_solver, layer_solver


@pytest.fixture
def quick_solvers(monkeypatch):
    """For a test of what reaches the solvers, and not of how well they do."""
    monkeypatch.setattr(budget, "REFIT_STEPS", 8)
    monkeypatch.setattr(layer_solver, "_ITERATIONS", 2)
    monkeypatch.setattr(basis_solver, "_STEPS", 2)


@pytest.fixture
def same_basis(monkeypatch):
    """For a test that compares a layer's features with the dense layer's."""
    monkeypatch.setattr(basis, "find_links", lambda *_: [])
