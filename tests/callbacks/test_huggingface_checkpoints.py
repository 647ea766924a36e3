"""Saving and loading in the ways that only the HuggingFace Trainer has."""

import pytest
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import CheckpointManager

from lightning_sp24 import (
    Phase,
    Sparse24TrainerCallback,
    Sparse24Warning,
)
from tests import models, oracle
from tests.callbacks.runs import (
    SCHEDULE,
    STEPS,
    HuggingFaceRun,
    is_24,
    small_llama,
)


@pytest.mark.parametrize(("best_step", "lowest"), [(1, False), (3, False), (4, True)])
def test_the_best_model_is_loaded_as_it_was_evaluated(best_step, lowest, tmp_path, recwarn):
    trainer = models.hf_trainer(
        small_llama(),
        [Sparse24TrainerCallback(schedule=[Phase(1)])],
        tmp_path,
        max_steps=4,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="best" if lowest else "steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="loss" if lowest else "is_best",
    )
    trainer.compute_metrics = lambda _: {"is_best": float(trainer.state.global_step == best_step)}
    trainer.train()
    losses = {it["step"]: it["eval_loss"] for it in trainer.state.log_history if "eval_loss" in it}
    assert trainer.evaluate()["eval_loss"] == losses[best_step]
    assert is_24(trainer.model) == (best_step > 1)
    assert any("in a dense phase" in str(it.message) for it in recwarn) == (best_step == 1)

    loaded = HuggingFaceRun.load_plainly(trainer.state.best_model_checkpoint)
    fresh = models.hf_trainer(loaded, [Sparse24TrainerCallback()], tmp_path)
    assert fresh.evaluate()["eval_loss"] == losses[best_step]
    assert fresh.predict(fresh.eval_dataset).metrics["test_loss"] == losses[best_step]


def test_a_best_model_from_before_the_callback_was_added_is_not_pruned(tmp_path):
    def train(callbacks, steps, resume=None):
        each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
        worst = {"metric_for_best_model": "loss", "greater_is_better": True}
        options = {"save_steps": 1, "load_best_model_at_end": True, **each_step, **worst}
        trainer = models.hf_trainer(small_llama(), callbacks, tmp_path, max_steps=steps, **options)
        trainer.train(resume)
        return trainer.model.state_dict()

    best = train([], 2)
    with pytest.warns(Sparse24Warning, match="from step 1, was written in a dense phase"):
        oracle.assert_same(train([Sparse24TrainerCallback(recipe="sparse")], 4, True), best)


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_just_in_time_checkpoint_resumes_exactly(event, tmp_path):
    """The Trainer writes one from inside an event after SIGTERM, and sends no `on_save`."""

    def save_at_step_4(self, args, state, control, **_):
        if state.global_step == 4:
            CheckpointManager(whole.trainer).execute_jit_checkpoint()

    whole = HuggingFaceRun(small_llama(), tmp_path, STEPS, schedule=SCHEDULE)
    whole.trainer.args.save_strategy = "no"
    whole.trainer.add_callback(type("Saver", (TrainerCallback,), {event: save_at_step_4}))
    whole.fit()
    resumed = HuggingFaceRun(small_llama(), tmp_path / "resumed", STEPS, schedule=SCHEDULE)
    resumed.fit(whole.checkpoint(4))
    oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_restoring_callback_states_changes_nothing(tmp_path):
    whole = HuggingFaceRun(small_llama(), tmp_path, STEPS, schedule=SCHEDULE).fit()
    resumed = HuggingFaceRun(small_llama(), tmp_path / "resumed", STEPS, schedule=SCHEDULE)
    resumed.trainer.args.restore_callback_states_from_checkpoint = True
    resumed.fit(whole.checkpoint(3))
    oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.callback.stats == whole.callback.stats


def test_model_init_converts_every_model_and_restarts_the_schedule(tmp_path):
    callback = Sparse24TrainerCallback(schedule=[Phase(2)])
    template = models.hf_trainer(small_llama(), [], tmp_path, max_steps=4)
    trainer = type(template)(
        args=template.args,
        model_init=lambda: small_llama(),
        train_dataset=template.train_dataset,
        callbacks=[callback],
    )
    trained = []
    for _ in range(2):
        trainer.train()
        trained.append(trainer.model)
        assert {layer.calls for layer in callback.report().converted} == {2}
    assert trained[0] is not trained[1]
    oracle.assert_same(*(model.state_dict() for model in trained))
    for name, weight in models.mlp_weights(trained[1]).items():
        start = models.mlp_weights(small_llama())[name]
        assert oracle.is_24_both_ways(weight)
        assert (weight != start)[weight != 0].all()
    assert "_save_optimizer_and_scheduler" not in vars(trainer)
