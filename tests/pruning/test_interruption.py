"""Ctrl-C at any point of `prune` leaves the model as it was or wholly pruned, and says which."""

import copy
import gc
import sys
from pathlib import Path

import pytest
import torch

from lightning_sp24 import prune, pruning
from lightning_sp24.pruning import isolation
from lightning_sp24.pruning.oneshot import blocks, replay
from tests import models, oracle
from tests.mixtures import mixture
from tests.pruning.test_oneshot import everything, quick, token_batches

FOLDER = str(Path(pruning.__file__).parent)
CHANGING = {"__enter__", "restore", "placed", "intercepted", "run_and_write", "write", "__init__"}
"""The functions that change the model, or put it back."""


def traced(on_line, *arguments):
    def trace(frame, event, _):
        code = frame.f_code
        if event == "line":
            on_line((code.co_filename, frame.f_lineno, frame.f_back.f_lineno))
        is_ours = code.co_filename.startswith(FOLDER) and "solve" not in code.co_filename
        return trace if is_ours and code.co_name in CHANGING else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        prune(*arguments)
    finally:
        sys.settrace(previous)


@quick
@pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")
def test_an_interruption_leaves_no_trace_and_a_clear_state():
    dense, batches, lines = mixture(num_local_experts=2).train(), token_batches(1, 1), []
    traced(lines.append, finished := copy.deepcopy(dense), batches)
    outcomes = {"The model is as it was.": dense, "The model is wholly pruned.": finished}
    latest = sorted({line: index for index, line in enumerate(lines)}.values())
    points, seen = [*latest[3:-40:50], *latest[-40::4]], set()
    for point in points:
        model, left = copy.deepcopy(dense), iter(range(point, -1, -1))
        before = everything(model)

        def interrupt(line, left=left):
            if not next(left):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) as caught:
            traced(interrupt, model, batches)
        assert everything(model) == before, lines[point]
        (note,) = getattr(caught.value, "__notes__", ["The model is as it was."])
        del caught
        gc.collect(1)  # which closes any context that was left open
        oracle.assert_same(model.state_dict(), outcomes[note].state_dict())
        assert torch.is_grad_enabled()
        assert torch.backends.mha.get_fastpath_enabled()
        seen.add(note)
    assert seen == outcomes.keys()


@quick
@pytest.mark.parametrize("mode", [isolation._CopyingTensors, blocks._Fp32Gemms, replay._Trace])
@pytest.mark.parametrize("recover_tokens", [0, 64])
def test_an_interruption_as_a_torch_mode_exits_leaves_none_on(mode, recover_tokens, monkeypatch):
    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(mode, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt, match="as it was"):
        prune(models.llama(num_hidden_layers=1), token_batches(2, 1), recover_tokens=recover_tokens)
    assert not torch._C._len_torch_function_stack()
    assert not torch._C._len_torch_dispatch_stack()
