"""The one-process run has to be fit to compare the engines with."""

from unittest import mock

import pytest

from lightning_sp24 import ops
from lightning_sp24.pruning.solve import layer_solver
from tests.distributed import loop


@pytest.mark.parametrize("clip", [None, loop.CLIP])
@pytest.mark.parametrize("case", loop.CALIBRATED)
def test_rounding_decides_no_choice_of_the_solver(case, clip):
    """Ranks sum in another order, which moves a score by about 1e-6. At a tie that close, some CPUs
    choose another mask, and the runs part.
    """
    with mock.patch.object(layer_solver, "ops", wraps=ops) as spy:
        loop.alone(case, clip=clip)
    assert spy.select_mask.called
    for call in spy.select_mask.call_args_list:
        squares = call.args[0]
        ranked = (squares / squares.mean()).sqrt().reshape(-1, 4).sort().values
        assert (ranked[:, 2] - ranked[:, 1]).min() > 3e-6, "Give `loop.network` another seed."
