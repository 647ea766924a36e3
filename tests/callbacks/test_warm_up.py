"""The dense steps with which a recipe starts: a run leaves them for good, or says so."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sp24 import Sparse24Callback, Sparse24TrainerCallback, Sparse24Warning
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import LightningRun, is_24, small_llama
from tests.callbacks.test_keep import pruned_llama, with_lora


def stopped_run(make_run, model, folder, planned, steps, **options):
    def stop(step):
        if make_run is LightningRun:
            run.trainer.should_stop = step == steps
        else:
            run.trainer.control.should_training_stop = step == steps

    run = make_run(model, folder, planned, after_step=stop, **options)
    return run


@pytest.mark.parametrize("recipe", ["sparse", "prune"])
def test_a_longer_run_does_not_go_back_into_the_warm_up(make_run, recipe, tmp_path):
    whole = make_run(small_llama(), tmp_path, 7, recipe=recipe).fit()
    longer = stopped_run(make_run, small_llama(), tmp_path / "b", 100, 5, recipe=recipe)
    longer.fit(whole.checkpoint(3))
    longest = stopped_run(make_run, small_llama(), tmp_path / "c", 200, 7, recipe=recipe)
    longest.fit(longer.checkpoint(5))
    oracle.assert_same(runs.weights(longest.model), runs.weights(whole.model))


def test_a_longer_run_that_is_still_dense_gets_the_longer_warm_up(make_run, tmp_path):
    short = stopped_run(make_run, pruned_llama(only="up_proj"), tmp_path, 20, 2).fit()
    longer = stopped_run(make_run, small_llama(), tmp_path / "b", 40, 3)
    with pytest.warns(Sparse24Warning, match=r"steps \[3\].*\[6\]"):
        longer.fit(short.checkpoint(2))


def test_layers_that_were_24_do_not_hide_a_stop_in_the_warm_up(make_run, tmp_path):
    run = stopped_run(make_run, pruned_llama(only="up_proj"), tmp_path, 40, 2)
    with pytest.warns(Sparse24Warning, match=r"2 steps, before sparsity started.*step 6"):
        run.fit()


def test_layers_that_were_24_do_not_hide_a_checkpoint_from_the_warm_up(tmp_path):
    run = LightningRun(pruned_llama(only="up_proj"), tmp_path, 7).fit()
    with pytest.warns(Sparse24Warning, match="before sparsity started, and is not 2:4"):
        run.trainer.validate(run.module, models.loader(), run.checkpoint(1), verbose=False)


def test_layers_that_were_24_do_not_hide_a_layer_that_is_never_called(make_run, tmp_path):
    model = pruned_llama(only="up_proj")
    model.model.layers[0].mlp.spare = torch.nn.Linear(32, 32)
    with pytest.warns(Sparse24Warning, match=r"not called in the first sparse step: \S*spare"):
        make_run(model, tmp_path, 7, layers="*.mlp").fit()


# The loss falls, so its maximum is at the first step.
@pytest.mark.parametrize(
    ("mode", "recipe", "warns"),
    [("max", None, True), ("min", None, False), ("max", "speedup", False)],
)
def test_lightning_says_when_the_best_checkpoint_is_dense(mode, recipe, warns, tmp_path, recwarn):
    saver = ModelCheckpoint(tmp_path, "best", monitor="val_loss", mode=mode)
    callbacks = [Sparse24Callback(recipe=recipe), saver]
    trainer = models.lightning_trainer(callbacks, max_steps=10, enable_checkpointing=True)
    data = runs.same_batch_every_epoch()
    trainer.fit(models.LanguageModule(small_llama()), data, data)
    assert is_24(LightningRun.load_plainly(saver.best_model_path)) == (mode == "min")
    assert any("best.ckpt" in str(it.message) for it in recwarn) == warns


def train_keeping_the_earliest(model, folder, **options):
    trainer = models.hf_trainer(
        model,
        [Sparse24TrainerCallback(recipe="prune")],
        folder,
        max_steps=8,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="step",
        greater_is_better=False,
        **options,
    )
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train()


def test_adapters_from_before_their_base_was_pruned_are_reported(tmp_path):
    with pytest.warns(Sparse24Warning, match=r"from step 1, holds adapters.*`eval_delay`"):
        train_keeping_the_earliest(with_lora(small_llama(), task_type="CAUSAL_LM"), tmp_path)


def test_eval_delay_keeps_the_best_model_out_of_the_warm_up(tmp_path, recwarn):
    model = small_llama()
    train_keeping_the_earliest(model, tmp_path, eval_delay=3)
    assert all((it == 0).sum() == it.numel() // 2 for it in models.mlp_weights(model).values())
    assert not any("best checkpoint" in str(it.message) for it in recwarn)
