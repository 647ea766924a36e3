"""Saving and loading in the ways that only Lightning has."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_sp24 import (
    Phase,
    Sparse24Callback,
    Sparse24Warning,
)
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import (
    SCHEDULE,
    STEPS,
    LightningRun,
    is_24,
    small_llama,
)


def test_a_second_fit_and_a_save_after_fit_continue_exactly(device, tmp_path):
    options = {"device": device, "schedule": SCHEDULE[:2]}
    whole = LightningRun(small_llama(), tmp_path, 7, optimizer=torch.optim.SGD, **options).fit()
    # Without momentum, because a second `fit` makes a new optimizer.
    run = LightningRun(small_llama(), tmp_path / "b", 6, optimizer=torch.optim.SGD, **options).fit()
    assert is_24(run.model)
    run.trainer.save_checkpoint(tmp_path / "after.ckpt")
    runs.assert_same_state(run.state(tmp_path / "after.ckpt"), run.state(whole.checkpoint(6)))

    run.trainer.fit_loop.epoch_loop.max_steps = 7
    run.fit()
    runs.assert_same_state(run.state(run.checkpoint(7)), run.state(whole.checkpoint(7)))
    oracle.assert_same(run.model.state_dict(), whole.model.state_dict())


def test_weights_replaced_between_fits_are_not_overwritten(tmp_path):
    run = LightningRun(small_llama(), tmp_path, 2, schedule=[Phase(0, mask_interval=None)]).fit()
    weight = run.model.model.layers[0].mlp.up_proj.weight
    mask = oracle.optimal_mask(weight.data.normal_())
    run.trainer.fit_loop.epoch_loop.max_steps = 3
    with pytest.warns(Sparse24Warning, match=r"replaced.*up_proj\.$"):
        run.fit()
    assert torch.equal(weight != 0, mask)


def test_a_checkpoint_written_on_ctrl_c_inside_a_step_resumes_exactly(tmp_path):
    class Interrupted(models.LanguageModule):
        def on_before_backward(self, loss):
            if self.global_step == 4:
                raise KeyboardInterrupt

    def fit(module, *callbacks, **resume):
        trainer = models.lightning_trainer(
            [Sparse24Callback(schedule=SCHEDULE), *callbacks],
            max_steps=STEPS,
            enable_checkpointing=bool(callbacks),
            default_root_dir=tmp_path,
        )
        trainer.fit(module, runs.same_batch_every_epoch(), **resume)
        return module.state_dict()

    with pytest.raises(SystemExit):
        fit(Interrupted(small_llama()), OnExceptionCheckpoint(tmp_path, "stop"))
    resumed = fit(models.LanguageModule(small_llama()), ckpt_path=tmp_path / "stop.ckpt")
    oracle.assert_same(resumed, fit(models.LanguageModule(small_llama())))


class Evaluated(models.LanguageModule):
    def test_step(self, batch):
        self.log("test_loss", self.model(**batch).loss)

    def predict_step(self, batch):
        return self.model(**batch).loss


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("weights_only", [False, True])
def test_validate_test_and_predict_from_a_checkpoint(activations, weights_only, tmp_path, recwarn):
    layers = {"mlp": "weight"} | ({"*.down_proj": "activation"} if activations else {})
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", save_weights_only=weights_only)
    data = runs.same_batch_every_epoch()
    models.lightning_trainer(
        [Sparse24Callback(layers=layers), saver], max_steps=3, enable_checkpointing=True
    ).fit(Evaluated(small_llama()), data, data)
    assert any("prunes activations" in str(it.message) for it in recwarn) == activations

    def evaluate(method):
        trainer = models.lightning_trainer([Sparse24Callback(layers=layers)])
        module, path = Evaluated(small_llama()), saver.best_model_path
        result = getattr(trainer, method)(module, data, ckpt_path=path)[0]
        return result.item() if method == "predict" else result.popitem()[1]

    (loss,) = {evaluate(method) for method in ("validate", "test", "predict")}
    assert (loss == saver.best_model_score.item()) != (activations and weights_only)


def test_evaluating_a_checkpoint_from_the_dense_warm_up_says_so(tmp_path):
    run = LightningRun(small_llama(), tmp_path, 2, schedule=SCHEDULE[:1]).fit()
    with pytest.warns(Sparse24Warning, match="before sparsity started, and is not 2:4"):
        run.trainer.validate(run.module, models.loader(), run.checkpoint(1))
