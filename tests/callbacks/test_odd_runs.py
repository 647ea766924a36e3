"""Runs that end early, start late, or have the wrong company."""

import subprocess
import sys
import threading
from pathlib import Path

import lightning
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback, Sparse24Warning
from lightning_sp24.training.schedule import Timeline
from tests import models, oracle
from tests.callbacks import regression
from tests.callbacks.regression import Regression, fit
from tests.callbacks.runs import HuggingFaceRun, is_24, logits, small_llama, weights


def test_a_run_that_stops_before_its_dense_tail_says_that_the_model_is_24():
    class Module(Regression):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 7

    with pytest.warns(Sparse24Warning, match="dropped at step 10. So the model is 2:4, not dense"):
        fit(Module(), options={"schedule": [Phase(0), Phase(10, enabled=False)]}, max_steps=20)


def test_an_optimizer_of_another_model_changes_nothing():
    stranger = nn.Parameter(torch.ones(3))
    stranger.grad, optimizer = torch.ones(3), torch.optim.SGD([stranger], 0.1)

    class Module(Regression):
        def on_before_backward(self, loss):
            (thread := threading.Thread(target=optimizer.step)).start()
            thread.join()

    alone, accompanied = Regression(), Module()
    for module in (alone, accompanied):
        fit(module, options={"recipe": "prune"}, accumulate_grad_batches=2)
    oracle.assert_same(accompanied.state_dict(), alone.state_dict())


def test_resuming_a_finished_run_chooses_no_new_masks(tmp_path):
    def train(resume):
        options = {"save_strategy": "steps", "save_steps": 6, "lr_scheduler_type": "linear"}
        trainer = models.hf_trainer(small_llama(), [Sparse24TrainerCallback()], tmp_path, **options)
        trainer.train(resume)
        return weights(trainer.model)

    oracle.assert_same(train(False), train(True))


def neox():
    """transformers saves its head under another key."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.GPTNeoXConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return transformers.GPTNeoXForCausalLM(config)


def vit():
    """And the layers of its MLPs."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
    return transformers.ViTForImageClassification(config)


def run_of(make_model, folder, **overrides):
    saving = {"save_strategy": "steps", "save_steps": 2} | overrides
    trainer = models.hf_trainer(make_model(), [Sparse24TrainerCallback()], folder, **saving)
    if make_model is vit:
        images = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(1))
        examples = [{"pixel_values": it, "labels": i % 2} for i, it in enumerate(images)]
        trainer.train_dataset = trainer.eval_dataset = examples
    return trainer


@pytest.mark.parametrize("make_model", [neox, vit])
def test_a_model_whose_keys_are_renamed_resumes_exactly(make_model, tmp_path):
    whole, resumed = run_of(make_model, tmp_path), run_of(make_model, tmp_path / "resumed")
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    oracle.assert_same(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("make_model", [neox, vit])
def test_and_ends_as_its_best_checkpoint(make_model, tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    (trainer := run_of(make_model, tmp_path, **evaluating, **worst)).train()
    best = type(trainer.model).from_pretrained(trainer.state.best_model_checkpoint)
    oracle.assert_same(weights(trainer.model), weights(best))
    assert is_24(best)


def test_under_a_keyword_a_run_keeps_its_checkpoints_layers(make_run, tmp_path):
    whole = make_run(small_llama(), tmp_path, 4, exclude="*.down_proj").fit()
    checkpoint = whole.checkpoint(2)
    for step in (3, 4):  # and so do the checkpoints that follow from it
        resumed = make_run(small_llama(), tmp_path / f"to {step}", 4)
        with pytest.warns(Sparse24Warning, match=r"decides otherwise on \S*down_proj"):
            checkpoint = resumed.fit(checkpoint).checkpoint(step)
        oracle.assert_same(weights(resumed.model), weights(whole.model))


def test_adapters_are_saved_with_a_base_that_was_masked_by_magnitude(tmp_path):
    model = peft.get_peft_model(small_llama(), peft.LoraConfig(r=2, target_modules=["up_proj"]))
    models.hf_trainer(model, [Sparse24TrainerCallback(recipe="sparse")], tmp_path).train()
    model.save_pretrained(tmp_path / "end")
    loaded = peft.PeftModel.from_pretrained(small_llama(), tmp_path / "end")
    torch.testing.assert_close(logits(loaded), logits(model))


def test_a_reference_model_is_refused_before_anything_is_pruned(tmp_path):
    run = HuggingFaceRun(small_llama(), tmp_path, 2)
    run.trainer.ref_model = small_llama()
    with pytest.raises(ValueError, match="has a reference model"):
        run.fit()
    oracle.assert_same(weights(run.model), weights(small_llama()))


def test_a_base_that_is_not_saved_with_its_adapters_is_not_pruned(tmp_path):
    (model := small_llama()).add_adapter(peft.LoraConfig(target_modules=["up_proj"]))
    before = weights(model)
    with pytest.raises(ValueError, match="get_peft_model"):
        HuggingFaceRun(model, tmp_path, 2, recipe="prune").fit()
    oracle.assert_same(weights(model), before)
    HuggingFaceRun(model, tmp_path, 2, recipe="speedup").fit()


def test_fast_dev_run_tries_a_sparse_step_of_any_schedule():
    schedule = [Phase(100, mask_interval=40), Phase(0.8, enabled=False)]
    callback = fit(Regression(), options={"schedule": schedule}, max_steps=1000, fast_dev_run=True)
    assert regression.calls(callback) == 1


def test_numpy_numbers_are_taken_as_pythons():
    phase = Phase(np.int64(3), mask_interval=np.int32(2), masked_decay=np.float32(0.5))
    assert repr(phase) == repr(Phase(3, mask_interval=2, masked_decay=0.5))
    assert repr(Phase(np.float32(0.5))) == repr(Phase(0.5))
    assert fit(Regression(), options={"log_every_n_steps": np.int64(2)}).stats


def test_a_long_chain_of_frozen_phases_keeps_the_first_mask():
    schedule = [Phase(step, mask_interval=None) for step in range(1100)]
    timeline = Timeline.resolve(tuple(schedule), 1100)
    assert timeline.position(1099).mask_step == 0


def test_each_trainer_names_its_own_callback(tmp_path):
    with pytest.raises(TypeError, match="a Sparse24TrainerCallback"):
        models.hf_trainer(small_llama(), [Sparse24Callback()], tmp_path)
    with pytest.raises(TypeError, match="a Sparse24Callback"):
        models.lightning_trainer([Sparse24TrainerCallback()]).fit(Regression())


def test_two_lightning_callbacks_are_refused():
    with pytest.raises(RuntimeError, match="Pass a single one"):
        models.lightning_trainer([Sparse24Callback(), Sparse24Callback()])


def test_fabric_is_refused_at_its_first_step():
    model, fabric = (
        models.mlp(),
        lightning.Fabric(accelerator="cpu", callbacks=[Sparse24Callback()]),
    )
    _, optimizer = fabric.setup(model, models.adamw(model.parameters()))
    with pytest.raises(TypeError, match=r"Fabric.*Sparse24Session\(model, optimizer\)"):
        optimizer.step()


def test_an_older_pytorch_lightning_may_be_installed_too():
    code = (
        "import pytorch_lightning; del pytorch_lightning.callbacks.WeightAveraging\n"
        "from tests.callbacks.regression import *\n"
        "fit(module := Regression()); assert is_24(module)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.gpu
@pytest.mark.size_rule
@pytest.mark.parametrize(("width", "backend"), [(32, "dense"), (1024, "native")])
def test_a_run_on_either_side_of_the_size_rule(make_run, width, backend, tmp_path):
    model = small_llama(hidden_size=width, intermediate_size=2 * width)
    tokens = torch.randint(models.VOCABULARY, (4, 512), device="cuda")
    outputs = []

    @torch.no_grad()
    def evaluate(step):
        with torch.autocast("cuda", torch.bfloat16):
            outputs.append(model(tokens).logits.float())

    run = make_run(model, tmp_path, 3, "cuda", evaluate, save_every=100).fit()
    assert {it.backend for it in run.callback.report().converted} == {backend}
    assert is_24(model)
    expected = model.cuda().double()(tokens).logits
    assert (outputs[-1] - expected).norm() < 0.03 * expected.norm()
