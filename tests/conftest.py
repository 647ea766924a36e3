import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from lightning_sp24 import Phase, Sparse24Callback, backends
from lightning_sp24.backends import devices, kernels, native, program
from lightning_sp24.core import operands, plan
from lightning_sp24.training.run import Run

SIZE_RULE = backends.FEWEST_OUTPUTS
DECISIONS = backends.device_obstacle, backends._for_gemms, backends._fall_back
DECISIONS += backends._say_unmeasured, plan.cached_plan

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

gc.set_threshold(50_000)  # importing and compiling make millions of objects that all stay
# pytest gives a handler to a logger that does not propagate, and torch then prints every graph.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").setLevel(logging.WARNING)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """pytest-randomly shuffles the tests, alike in every run unless `--randomly-seed` is given."""
    config.option.randomly_reset_seed = False
    if getattr(config.option, "randomly_seed", None) == "default":
        config.option.randomly_seed = 24


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU with sparse tensor cores"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A GPU test's layers are small, and it is the sparse kernels that it is there to test."""
    is_lifted = item.get_closest_marker("gpu") and not item.get_closest_marker("size_rule")
    if (limit := 0 if is_lifted else SIZE_RULE) != backends.FEWEST_OUTPUTS:
        backends.FEWEST_OUTPUTS = limit
        forget_decisions()


def forget_decisions():
    for cache in DECISIONS:
        cache.cache_clear()


@pytest.fixture(scope="module", autouse=True)
def _cheap_garbage_collection():
    """accelerate collects before every run, and scanning the imports takes longer than the run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    """Tuning cuSPARSELt for every random shape would take minutes. It has tests of its own."""
    monkeypatch.setenv("LIGHTNING_SP24_TUNE", "0")


@pytest.fixture
def undecided():
    """For a test that changes what the cached decisions rest on, or expects a first warning."""
    forget_decisions()
    yield
    forget_decisions()


@pytest.fixture
def force(monkeypatch, undecided):
    """Gives every device one entry of the device table."""

    def force_entry(entry):
        monkeypatch.setattr(devices, "architecture", lambda device: entry)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: f"{entry.name} GPU")
        forget_decisions()

    return force_entry


@pytest.fixture
def c_calls(monkeypatch, force):
    """Takes CPU tensors down the kernels' path, as far as the C call, which it only notes."""
    calls = []
    monkeypatch.setattr(backends, "device_obstacle", lambda device: None)
    force(devices.HOPPER)
    monkeypatch.setattr(native, "_split_count", lambda *_: 2)
    monkeypatch.setattr(program, "_PROGRAMS", {})
    monkeypatch.setattr(kernels, "run", lambda code, _, buffers: calls.append((code, buffers)))
    return calls


@pytest.fixture(autouse=True)
def _own_precision():
    """transformers and Lightning change this for the whole process."""
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def packs(monkeypatch):
    """Grows by one whenever a layer packs its weight on the reference backend."""
    calls, cast = [], operands.cast

    def counted(formats, source, *others):
        calls.extend([1] * isinstance(source, torch.nn.Parameter))
        return cast(formats, source, *others)

    monkeypatch.setattr(operands, "cast", counted)
    return calls


@pytest.fixture
def in_a_run():
    """Puts a model into the first sparse batch of a run, and gives the session."""
    sessions = []

    def start(model, gradient="ste", gemms=None, **options):
        callback = Sparse24Callback(schedule=[Phase(0, gradient, gemms=gemms)], **options)
        sessions.append(session := Run(callback._options, model, total_steps=10))
        session.begin_batch(0, ends_step=True, measured=False)
        return session

    yield start
    for session in sessions:
        session.finish(prune=False)


@pytest.fixture
def run_of():
    """Puts a model into a batch in the middle of a recipe's run, and gives the run."""
    runs = []

    def start(model, **options):
        runs.append(run := Run(Sparse24Callback(**options)._options, model, total_steps=1000))
        run.begin_batch(501, ends_step=True, measured=False)
        return run

    yield start
    for run in runs:
        run.finish(prune=False)
