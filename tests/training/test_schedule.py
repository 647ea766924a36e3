import pytest

from lightning_sp24 import Phase, Sparse24Warning
from lightning_sp24.training.schedule import Timeline, parse_schedule


def resolve(schedule, total_steps):
    return Timeline.resolve(parse_schedule(schedule), total_steps)


def test_phases_and_masks_by_step():
    schedule = [
        Phase(2, mask_interval=3),
        {"start": 0.35, "gradient": "24dense", "mask_interval": None},
        Phase(9, enabled=False),
        Phase(0.5, mask_interval=None),
    ]
    timeline = resolve(schedule, 20)
    positions = list(map(timeline.position, range(12)))
    assert [position.index for position in positions] == [-1, -1, 0, 0, 0, 0, 0, 1, 1, 2, 3, 3]
    masks = [None, None, 2, 2, 2, 5, 5, 5, 5, None, 10, 10]
    assert [position.mask_step for position in positions] == masks
    assert timeline.position(7).phase.gradient == "dense"


def test_shares_are_not_lost_to_rounding():
    assert [resolve([Phase(n / 100)], 100).starts[0] for n in range(100)] == list(range(100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": -1}, "starts at"),
        ({"start": 1.0}, "starts at"),
        ({"start": True}, "starts at"),
        ({"start": "5"}, "starts at"),
        ({"start": float("nan")}, "starts at"),
        ({"start": 0, "gradient": "sprase"}, "Did you mean 'sparse'"),
        ({"start": 0, "enabled": "off"}, "True or False"),
        ({"start": 0, "mask_interval": 0}, "None to freeze"),
        ({"start": 0, "masked_decay": -1}, "masked_decay"),
        ({"start": 0, "masked_decay": 0.1, "enabled": False}, "needs a mask"),
        ({"start": 0, "interval": 4}, "Did you mean 'mask_interval'"),
    ],
)
def test_bad_phases(options, message):
    with pytest.raises(ValueError, match=message):
        parse_schedule([options])


@pytest.mark.parametrize(
    ("schedule", "total_steps", "message"),
    [
        ([], 10, "never turns sparsity on"),
        ([Phase(0, enabled=False)], 10, "never turns sparsity on"),
        ([Phase(5), Phase(5)], 10, "after the one before"),
        ([Phase(8), Phase(0.5)], 10, "out of order"),
        ([Phase(10)], 10, "the run has 10 optimizer steps"),
        ([Phase(0), Phase(0.8, enabled=False)], 1, "never start"),
        ([Phase(0.5)], None, "length is unknown"),
    ],
)
def test_bad_schedules(schedule, total_steps, message):
    with pytest.raises(ValueError, match=message):
        resolve(schedule, total_steps)


def test_a_later_phase_that_never_runs_is_reported():
    with pytest.warns(Sparse24Warning, match="Phase 1 of the schedule will never run"):
        resolve([Phase(0), Phase(50, enabled=False)], 10)
