import pytest


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("reference", "cpu"), id="reference"),
        pytest.param(("native", "cuda"), id="native", marks=pytest.mark.gpu),
        pytest.param(("cusparselt", "cuda"), id="cusparselt", marks=pytest.mark.gpu),
    ],
)
def place(request):
    return request.param
