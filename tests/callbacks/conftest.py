import signal

import pytest

from tests.callbacks.runs import RUNS


@pytest.fixture(scope="module", params=RUNS)
def make_run(request):
    return RUNS[request.param]


@pytest.fixture(autouse=True)
def _keep_ctrl_c_working():
    """Lightning ignores the signal from the first KeyboardInterrupt on."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)
