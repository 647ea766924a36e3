"""A phase's `gemms`: which layers are sparse, and in which GEMMs."""

import pytest
import torch
from torch import nn

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning
from tests import models, oracle
from tests.callbacks import runs
from tests.training import loops

SCHEDULE = [
    Phase(0, gemms={"all": "wgrad", "mlp": "forward+dgrad+wgrad"}),
    Phase(2, gemms="dgrad+wgrad"),
    Phase(4, gemms={"*.up_proj": "forward+dgrad"}),
]


def session_for(model, *schedule, **options):
    optimizer = loops.sgd(model.parameters())
    return Sparse24Session(model, optimizer, total_steps=4, schedule=schedule, **options), optimizer


@pytest.mark.parametrize("make_run", runs.RUNS.values())
def test_each_phase_masks_its_own_layers_and_resumes_exactly(make_run, device, tmp_path):
    def run(folder):
        options = {"schedule": SCHEDULE, "layers": "all", "fp8": "all"}
        return make_run(runs.small_llama(), tmp_path / folder, 6, device, **options)

    def masked(model):
        layers = [it for it in model.named_modules() if isinstance(it[1], nn.Linear)]
        return {name.rpartition(".")[2] for name, it in layers if oracle.rows_are_24(it.weight)}

    whole = run("whole").fit()
    saved = [masked(make_run.load_plainly(whole.checkpoint(step))) for step in (2, 4, 6)]
    assert saved == [{"gate_proj", "up_proj", "down_proj"}, set(), {"up_proj"}]
    assert masked(whole.model) == {"up_proj"}
    assert sorted(it.calls for it in whole.callback.report().converted) == [4] * 6 + [6]
    for step in (1, 3):
        resumed = run(f"resumed{step}").fit(whole.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_a_sparse_wgrad_leaves_the_function_and_the_weights_whole():
    model, dense, x = loops.network(), loops.network(), loops.inputs(0)
    session, optimizer = session_for(model, Phase(0, gemms="wgrad"))
    with session:
        torch.testing.assert_close(model(x), dense(x))
        loops.train(model, [optimizer], range(4))
    loops.train(dense, [loops.sgd(dense.parameters())], range(4))
    assert type(model[0]) is nn.Linear
    assert model[0].weight.all()
    assert 0 < (model[0].weight - dense[0].weight).norm() < 0.2 * dense[0].weight.norm()
    assert (session.stats["sp24/enabled"], session.stats["sp24/sparsity"]) == (1, 0)
    assert not session.summary().is_sparse


def test_a_run_that_ends_before_its_masks_says_so():
    model = loops.network()
    session, optimizer = session_for(model, Phase(0, gemms="wgrad"), Phase(3))
    with pytest.warns(Sparse24Warning, match="not 2:4. Train past step 3"), session:
        loops.train(model, [optimizer], range(2))


def test_a_layer_that_is_never_called_is_an_error():
    model = loops.network()
    session, optimizer = session_for(model, Phase(0, gemms="wgrad"))
    with pytest.raises(RuntimeError, match="No converted layer was called"), session:
        loops.train(model, [optimizer], [0], call=lambda it, x: (x @ it[0].weight.t()).sum())


def test_frozen_layers_have_no_wgrad():
    (model := loops.network())[0].requires_grad_(False)
    with pytest.warns(Sparse24Warning, match="no wgrad .* dense: 0"):
        session_for(model, Phase(0, gemms="wgrad"))[0].start()


@pytest.mark.parametrize(
    ("phase", "options", "message"),
    [
        ({"gemms": "wgard"}, {}, "Did you mean 'wgrad'"),
        ({"gemms": ["wgrad"]}, {}, "is not one of"),
        ({"gemms": "forward"}, {}, "Add 'dgrad'"),
        ({"gemms": {}}, {}, "must map"),
        ({"gemms": "wgrad", "enabled": False}, {}, "no sparse GEMM"),
        ({"gemms": "wgrad", "masked_decay": 1e-4}, {}, "there is no mask"),
        ({"gemms": "wgrad"}, {"recipe": "prune"}, "masks every selected layer"),
        ({"gemms": "wgrad"}, {"backend": "cusparselt"}, "our own kernels"),
        ({"gemms": "forward+dgrad"}, {"layers": {"mlp": "activation"}}, "sparse weights only"),
        ({"gemms": {"*.q_proj": "wgrad"}}, {}, "Widen `layers`"),
        ({"gemms": {"mpl": "wgrad"}}, {}, "`gemms` pattern 'mpl' matches no .* 'mlp'"),
    ],
)
def test_bad_gemms_change_nothing(phase, options, message):
    model = models.llama(num_hidden_layers=1)
    with pytest.raises(ValueError, match=message):
        session_for(model, {"start": 0, **phase}, **options)[0].start()
    assert not any(hasattr(it, "sp24") for it in model.modules())
