from types import SimpleNamespace

import pytest
import torch

from lightning_sp24 import backends
from lightning_sp24.backends import library

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch, undecided):
    """Pretends to have a GPU, a driver for some CUDA version, and a library built for another."""

    def pretend(driver, built_for=13000):
        def run(program, queue):
            return b"no driver" if 0 < driver // 1000 < built_for // 1000 else None

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(library, "_driver_version", lambda: driver)
        monkeypatch.setattr(library, "load", lambda: SimpleNamespace(sp24_run=run))

    return pretend


@pytest.mark.parametrize("backend", ["auto", "native", "cusparselt"])
def test_an_old_driver_is_refused_before_any_kernel(machine, backend):
    machine(12080)
    with pytest.raises(library.LibraryError, match=r"CUDA 13 \(580 or newer\).* CUDA 12\.8\."):
        backends.check_device(backend, GPU)
    backends.check_device("reference", GPU)


@pytest.mark.parametrize(("driver", "built_for"), [(13000, 13000), (12080, 12080), (0, 13000)])
def test_a_driver_that_may_do_is_accepted(machine, driver, built_for):
    machine(driver, built_for)
    assert backends.device_obstacle(GPU) is None


@pytest.mark.gpu
def test_the_real_library_runs_an_empty_program(monkeypatch):
    assert library._driver_version() >= 12000
    monkeypatch.setattr(library, "_driver_version", lambda: 12080)
    library.check_driver(0)
