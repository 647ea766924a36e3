"""Layers that are not a run's to prune."""

import copy

import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_sp24 import Phase, Sparse24Warning
from tests import models, oracle
from tests.callbacks import regression
from tests.callbacks.regression import Regression, fit
from tests.callbacks.runs import HuggingFaceRun, small_llama, weights


class Distilling(Regression):
    def __init__(self, kind="frozen"):
        super().__init__()
        self.kind, self.teacher = kind, models.mlp().requires_grad_(kind != "frozen")

    def training_step(self, batch):
        with torch.no_grad():
            target = self.teacher(batch)
        return F.mse_loss(self.net(batch), target)

    def train_dataloader(self):
        return regression.data(batches=1)  # Lightning resumes only that exactly

    def configure_optimizers(self):
        return torch.optim.SGD((self.net if self.kind == "left out" else self).parameters(), 0.1)


def is_24(network):
    return oracle.is_24_both_ways(network[0].weight) and oracle.is_24_both_ways(network[2].weight)


@pytest.mark.parametrize("recipe", ["sparse", "prune"])
@pytest.mark.parametrize("kind", ["frozen", "left out", "without gradients"])
def test_a_teacher_is_left_alone(device, kind, recipe):
    module = Distilling(kind)
    teacher = copy.deepcopy(module.teacher.state_dict())
    options = {"recipe": recipe, "pattern": "transposable"}
    with pytest.warns(Sparse24Warning, match=r"teacher\.0, teacher\.2"):
        callback = fit(module, device=device, options=options, max_steps=10)
    oracle.assert_same(module.teacher.state_dict(), teacher)
    assert is_24(module.net)
    assert callback.layer_stats.keys() == {"net.0", "net.2"}
    assert [it.calls for it in callback.report().converted][2:] == [0, 0]


def test_a_run_with_a_teacher_resumes_exactly(tmp_path):
    whole, resumed = Distilling("without gradients"), Distilling("without gradients")
    options = {"options": {"schedule": [Phase(1)]}, "enable_checkpointing": True}
    fit(whole, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), **options)
    callback = regression.Sparse24Callback(**options["options"])
    models.lightning_trainer([callback]).fit(resumed, ckpt_path=tmp_path / "step=2.ckpt")
    oracle.assert_same(resumed.state_dict(), whole.state_dict())


def test_a_frozen_layer_that_is_named_is_pruned_with_a_warning():
    with pytest.warns(Sparse24Warning, match=r"pruned all the same.*teacher\.0"):
        fit(module := Distilling(), options={"layers": ["net", "teacher"], "recipe": "sparse"})
    assert is_24(module.teacher)


def test_a_layer_turns_24_once_it_is_unfrozen():
    class Module(Regression):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    module = Module()
    module.net[0].requires_grad_(False)
    fit(module)
    assert is_24(module.net)


@pytest.mark.parametrize("start", [0, 1])
def test_a_run_whose_first_gradients_come_late_ends_24(start):
    class Module(Regression):
        def training_step(self, batch):
            hidden = self.net(batch)
            return F.mse_loss(
                self.scale * (hidden.detach() if self.global_step < 3 else hidden), batch
            )

    module = Module()
    module.scale = nn.Parameter(torch.ones(()))
    fit(module, options={"schedule": [Phase(start)]})
    assert is_24(module.net)


def test_a_scorer_that_only_validation_calls_stays_dense(device):
    class Scored(Distilling):
        training_step = Regression.training_step

        def validation_step(self, batch):
            oracle.assert_same(self.teacher(batch), original.to(self.device)(batch))

        def val_dataloader(self):
            return regression.data()

    module = Scored("without gradients")
    original = copy.deepcopy(module.teacher)
    fit(module, device=device, options={"schedule": [Phase(0)]})
    oracle.assert_same(module.teacher.state_dict(), original.cpu().state_dict())


@pytest.mark.parametrize("is_called_too", [False, True])
def test_a_weight_that_training_reads_directly_is_the_one_that_is_validated(is_called_too):
    class Fused(Regression):
        def read(self, x):
            return F.linear(self.net[:2](x), self.net[2].weight, self.net[2].bias)

        def training_step(self, batch):
            called = self.net(batch) if is_called_too else None
            output = self.read(batch)
            if is_called_too:
                torch.testing.assert_close(output, called)
            return F.mse_loss(output, batch)

        def validation_step(self, batch):
            torch.testing.assert_close(self.net(batch), self.read(batch))

        def val_dataloader(self):
            return regression.data()

    fit(module := Fused(), options={"schedule": [Phase(0)]})
    assert oracle.is_24_both_ways(module.net[2].weight) == is_called_too


def test_a_layer_that_is_replaced_is_named_and_no_longer_counted():
    class Replace(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.net[2] = nn.Linear(40, 16)

    with pytest.warns(Sparse24Warning, match=r"replaced.*: net\.2\."):
        callback = fit(module := Regression(), Replace())
    assert callback.layer_stats.keys() == {"net.0"}
    assert oracle.is_24_both_ways(module.net[0].weight)
    assert module.net[2].weight.all()


def test_the_dense_layers_of_a_24_base_stay_dense_under_adapters(tmp_path):
    base = small_llama()
    up = base.model.layers[0].mlp.up_proj.weight
    up.data *= oracle.rowwise_mask(up)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["down_proj"]))
    frozen = {key: it for key, it in weights(model).items() if "lora_" not in key}
    HuggingFaceRun(model, tmp_path, 8, save_every=100).fit()
    oracle.assert_same({key: weights(model)[key] for key in frozen}, frozen)


def test_a_24_matrix_that_no_converted_layer_holds_is_named():
    module = Regression()
    module.net = nn.TransformerEncoderLayer(16, 2, 40, dropout=0.0)
    for weight in (module.net.self_attn.in_proj_weight, module.net.linear1.weight):
        weight.data *= oracle.rowwise_mask(weight)
    with pytest.raises(ValueError, match=r"their zeros: net\.self_attn\.in_proj_weight\."):
        fit(module)
