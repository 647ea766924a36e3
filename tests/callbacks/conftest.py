import gc
import signal

import pytest

from tests.callbacks.runs import RUNS


@pytest.fixture(scope="module", params=RUNS)
def make_run(request):
    return RUNS[request.param]


@pytest.fixture(scope="package", autouse=True)
def _cheap_garbage_collection():
    """accelerate collects before every run, and scanning the imports takes longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _keep_ctrl_c_working():
    """Lightning ignores the signal from the first KeyboardInterrupt on."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)
