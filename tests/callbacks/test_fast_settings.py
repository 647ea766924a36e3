"""`weight_grad`, `fp8` and activation layers through both trainers."""

import pytest
import torch

from lightning_sp24 import Phase
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import small_llama


@pytest.mark.parametrize(
    "options",
    [{"weight_grad": "mvue"}, {"fp8": True}, {"weight_grad": "mvue", "fp8": True}],
    ids=str,
)
def test_they_change_the_run_learn_and_resume_exactly(make_run, device, options, tmp_path):
    def run(folder, **settings):
        return make_run(small_llama(), tmp_path / folder, 8, device, layers="all", **settings)

    whole, plain = run("whole", **options).fit(), run("plain").fit()
    assert runs.is_24(whole.model)
    assert not torch.equal(runs.logits(whole.model), runs.logits(plain.model))
    losses = [
        it.cpu()(**runs.probe()).loss.item() for it in (whole.model, plain.model, small_llama())
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
    assert losses[0] < 0.9 * losses[2]

    resumed = run("resumed", **options)
    torch.manual_seed(123)  # the seed has to come from the checkpoint
    resumed.fit(whole.checkpoint(3))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_activation_layers_report_the_energy_that_they_drop(make_run, device, tmp_path):
    model, inputs = small_llama(), []
    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().flatten(0, 1)))
    options = {
        "layers": {"*.down_proj": "activation"},
        "schedule": [Phase(0)],
        "log_every_n_steps": 3,
    }
    with pytest.warns(Warning, match="activation"):
        stats = make_run(model, tmp_path, 3, device, **options).fit().callback.stats
    energy = inputs[-1].double().square()
    dropped = energy[~oracle.rowwise_mask(inputs[-1])].sum() / energy.sum()
    assert stats["sp24/activation_dropped_energy"] == pytest.approx(dropped.item(), rel=1e-3)
    assert all(weight.all() for weight in models.mlp_weights(model).values())
