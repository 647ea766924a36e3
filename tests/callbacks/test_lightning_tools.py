"""The Lightning callback beside averaging, tuners, the command line and loggers."""

import copy
import gc
import importlib
import sys

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_sp24 import Phase, Sparse24Callback
from tests import models, oracle
from tests.callbacks.regression import Regression, Steps, calls, data, fit, is_24
from tests.callbacks.runs import unmasked


@pytest.mark.parametrize("listed_first", [True, False])
def test_weight_averaging_validates_saves_and_resumes_a_24_model(device, listed_first, tmp_path):
    def train(module, folder, resume=None):
        callbacks = [Sparse24Callback(), EMAWeightAveraging(decay=0.7)][
            :: 1 if listed_first else -1
        ]
        saver = ModelCheckpoint(folder, "{step}", monitor="val_loss", save_top_k=-1)
        trainer = models.lightning_trainer([*callbacks, saver], device, enable_checkpointing=True)
        trainer.fit(module, data(), data(), ckpt_path=resume)
        return trainer, saver

    def validate(trainer, module):
        return trainer.validate(module, data(), verbose=False)[0]["val_loss"]

    module = Regression(lr=1.0)
    trainer, saver = train(module, tmp_path)
    assert is_24(module)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    last = saver.best_k_models[str(tmp_path / "step=6.ckpt")]
    exactly = {"rel": 0 if device == "cpu" else 0.01}
    for path, loss in {**saver.best_k_models, tmp_path / "after.ckpt": last}.items():
        loaded = Regression.load_from_checkpoint(path, "cpu", weights_only=True)
        assert is_24(loaded)
        plain = models.lightning_trainer([], device)
        assert validate(plain, loaded) == pytest.approx(loss.item(), **exactly)

    resumed = Regression(lr=1.0)
    train(resumed, tmp_path / "resumed", tmp_path / "step=2.ckpt")
    oracle.assert_same(resumed.state_dict(), module.state_dict())
    assert validate(trainer, module) == pytest.approx(last.item(), **exactly)


def test_stochastic_weight_averaging_ends_with_the_masked_average(device):
    seen = []

    class Module(Regression):
        def on_train_epoch_start(self):
            seen.append(unmasked(self.net[0].weight).cpu())

        def on_train_batch_start(self, *_):
            self.last_mask = oracle.optimal_mask(unmasked(self.net[0].weight)).cpu()

    module, swa = Module(lr=1.0), StochasticWeightAveraging(1.0, 2, 1, device=None)
    fit(module, swa, device=device, max_steps=-1, max_epochs=4)
    assert is_24(module)
    expected = torch.stack(seen[1:]).mean(0) * module.last_mask
    torch.testing.assert_close(module.net[0].weight.detach(), expected)


@pytest.mark.parametrize("as_callback", [False, True])
def test_the_learning_rate_finder_leaves_the_run_as_it_was(as_callback, tmp_path):
    module, callback = Regression(), Sparse24Callback(schedule=[Phase(2)])
    finders = [LearningRateFinder(num_training_steps=20)] if as_callback else []
    trainer = models.lightning_trainer([callback, *finders], default_root_dir=tmp_path)
    if not as_callback:
        Tuner(trainer).lr_find(module, num_training=20)
    trainer.fit(module)
    assert module.lr != 0.1
    expected = Regression(module.lr)
    assert calls(callback) == calls(fit(expected, options={"schedule": [Phase(2)]}))
    oracle.assert_same(module.state_dict(), expected.state_dict())


def test_a_learning_rate_sweep_in_the_middle_of_a_run_loses_no_pruned_weight(tmp_path):
    around = []

    class Midway(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1 and not around:
                around.append(module.net[0].weight.detach().clone())
                self.lr_find(trainer, module)
                around.append(module.net[0].weight.detach().clone())

    module = Regression()
    fit(module, Midway(num_training_steps=5, update_attr=False), default_root_dir=tmp_path)
    oracle.assert_same(*around)
    assert is_24(module)
    assert type(module.net[0]) is nn.Linear


CONFIG = """
trainer:
  accelerator: cpu
  max_steps: 8
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: lightning_sp24.Sparse24Callback
      init_args:
        layers: %s
        exclude: [net.2]
        schedule:
          - {start: 0, enabled: false}
          - {start: 1, mask_interval: 2, masked_decay: 6e-5}
          - {start: 0.75, gradient: 24dense, mask_interval: null}
"""


@pytest.mark.parametrize("layers", ["all", "[net.*]", "{net.*: weight}"])
def test_lightning_cli_with_yaml(layers, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "given.yaml").write_text(CONFIG % layers)
    expected = Regression()
    schedule = [Phase(1, mask_interval=2, masked_decay=6e-5), Phase(6, "dense", mask_interval=None)]
    fit(expected, options={"schedule": schedule, "layers": "net.0"}, max_steps=8)
    # The second run reads the configuration that the first one saved.
    for name, folder in (("given.yaml", tmp_path), ("config.yaml", tmp_path / "again")):
        args = ["fit", f"--config={tmp_path / name}", f"--trainer.default_root_dir={folder}"]
        cli = LightningCLI(Regression, args=args)
        oracle.assert_same(cli.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_both_namespaces(namespace, tmp_path):
    package = importlib.import_module(namespace)
    module, expected = type("Module", (Steps, package.LightningModule), {})(), Regression()
    trainer = package.Trainer(
        callbacks=Sparse24Callback(), accelerator="cpu", max_steps=6, default_root_dir=tmp_path
    )
    trainer.fit(module)
    fit(expected)
    oracle.assert_same(module.state_dict(), expected.state_dict())
    stored = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert stored["callbacks"]["Sparse24Callback"]["step"] == 5


def test_data_parallel_inside_the_module_is_refused():
    module = Regression()
    module.net = nn.DataParallel(module.net)
    with pytest.raises(RuntimeError, match="does not support DataParallel"):
        fit(module)


def test_a_copy_made_during_the_run_is_independent_and_saves_masked():
    copies = []

    class Module(Regression):
        def on_train_batch_end(self, *_):
            copies.append(copy.deepcopy(self.net))

    module = Module()
    fit(module, max_steps=2)
    oracle.assert_same(copies[-1].state_dict(), module.net.state_dict())
    assert type(copies[-1][0].weight) is torch.nn.Parameter
    assert copies[-1][0].weight.data_ptr() != module.net[0].weight.data_ptr()
    assert copies[-1].state_dict(keep_vars=True)["0.weight"] is copies[-1][0].weight


@pytest.mark.parametrize("has_matplotlib", [True, False])
def test_the_plot_reaches_tensorboard(has_matplotlib, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    if not has_matplotlib:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    callback = fit(Regression(), logger=TensorBoardLogger(tmp_path), log_every_n_steps=2)
    (events,) = tmp_path.rglob("events.out.*")
    images = EventAccumulator(str(events)).Reload().Tags()["images"]
    assert images == ["sp24/history"] * has_matplotlib
    if has_matplotlib:
        (energy,) = (axes for axes in callback.plot().axes if "Kept energy" in axes.get_title())
        steps, energies = energy.lines[0].get_data()
        assert list(steps) == [2, 4, 6]
        assert energies[-1] == 100 * callback.stats["sp24/kept_energy"]


def live_tensor_bytes():
    gc.collect()
    tensors = [it for it in gc.get_objects() if type(it) in (torch.Tensor, nn.Parameter)]
    return sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)


def test_memory_stays_flat_over_a_long_run_and_over_many_fits(device):
    held = []

    class Module(Regression):
        def on_train_batch_end(self, *_):
            if self.global_step in (100, 1000, 1020, 1100):
                held.append(live_tensor_bytes())

    module, callback = Module(), Sparse24Callback(schedule=[Phase(0, mask_interval=10)])
    trainer = models.lightning_trainer([callback], device, log_every_n_steps=2)
    for steps in (1000, *range(1010, 1101, 10)):
        trainer.fit_loop.epoch_loop.max_steps = steps
        trainer.fit(module)
    assert held[1] <= held[0] + 4 * 128  # the plot's losses, of which there are no more
    assert held[3] <= held[2]
    assert len(callback._history.records) < 300
