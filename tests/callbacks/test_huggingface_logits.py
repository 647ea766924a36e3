"""accelerate copies a model's logits to fp32. The callback spares that where nothing reads them."""

import copy
import functools
import pickle

import peft
import pytest
import torch
import transformers
from accelerate.utils import operations

from lightning_sp24 import Sparse24TrainerCallback
from lightning_sp24.callbacks.huggingface_link import TrainerLink
from tests import models, oracle
from tests.callbacks.runs import probe, small_llama

STEPS = 2


@pytest.fixture
def copies(monkeypatch):
    """Grows by one whenever accelerate converts 16-bit logits."""
    found, convert = [], operations.convert_to_fp32

    def counted(outputs):
        parts = outputs.values() if isinstance(outputs, dict) else outputs
        found.extend(1 for part in parts if getattr(part, "dtype", None) == torch.bfloat16)
        return convert(outputs)

    monkeypatch.setattr(operations, "convert_to_fp32", counted)
    return found


def make_trainer(model, folder, device="cpu", teacher=None, **overrides):
    options = {"recipe": "speedup"} if teacher is None else {"recipe": "prune", "distill": teacher}
    callbacks = [Sparse24TrainerCallback(**options)]
    return models.hf_trainer(
        model, callbacks, folder, device, max_steps=STEPS, bf16=True, **overrides
    )


class ReturningTuples(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels=labels, return_dict=False)


class CallingItself(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        outputs = super().forward(input_ids, labels=labels)
        if labels is not None:
            outputs.loss += self(input_ids).logits.mean()
        return outputs


MODELS = {
    "plain": lambda model: model,
    "LoRA": lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")),
    "tuples": lambda model: ReturningTuples(model.config),
}


@pytest.mark.parametrize(
    ("kind", "distils"), [*zip(MODELS, [False] * 3, strict=True), ("plain", True)]
)
def test_a_training_step_makes_no_copy_and_is_the_same(
    device, kind, distils, copies, tmp_path, monkeypatch
):
    def train():
        model, teacher = MODELS[kind](small_llama()), small_llama() if distils else None
        trainer = make_trainer(model, tmp_path, device, teacher, gradient_accumulation_steps=2)
        return trainer.train().training_loss, model.state_dict()

    loss, weights = train()
    assert not copies
    monkeypatch.setattr(TrainerLink, "spare_unread_outputs", lambda _: None)
    expected_loss, expected_weights = train()
    assert (len(copies), loss) == (2 * STEPS, expected_loss)
    oracle.assert_same(weights, expected_weights)


def with_own_compute_loss(trainer):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.square().mean()

    trainer.__class__ = Own


def with_forward_wrapped_in_the_run(trainer):
    class Wrapping(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            forward = model.forward
            model.forward = functools.wraps(forward)(lambda **inputs: forward(**inputs))

    trainer.add_callback(Wrapping())


READERS = {
    "compute_loss": with_own_compute_loss,
    "compute_loss_func": lambda trainer: setattr(
        trainer, "compute_loss_func", lambda outputs, *_, **__: outputs.logits.square().mean()
    ),
    "label smoothing": lambda trainer: setattr(
        trainer, "label_smoother", transformers.trainer_pt_utils.LabelSmoother()
    ),
    "a hook": lambda trainer: trainer.model.register_forward_hook(lambda *_: None),
    "a wrapper": with_forward_wrapped_in_the_run,
}


@pytest.mark.parametrize("reader", READERS)
def test_code_that_may_read_the_logits_gets_them_in_fp32(reader, copies, tmp_path):
    READERS[reader](trainer := make_trainer(small_llama(), tmp_path))
    trainer.train()
    assert len(copies) == STEPS


def test_so_does_a_model_that_calls_itself(copies, tmp_path):
    # accelerate enters one autocast object twice here, which would leave autocast on for good.
    with torch.autocast("cpu", enabled=False):
        make_trainer(CallingItself(small_llama().config), tmp_path).train()
    assert len(copies) == STEPS


def test_evaluation_callbacks_copies_and_the_result_are_as_without_it(tmp_path):
    class Looking(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            outputs = [net(**probe()) for net in (model, copy.deepcopy(model))]
            outputs.append(trainer.compute_loss(model, probe(), True)[1])
            dtypes.extend(output.logits.dtype for output in outputs)

    dtypes, trainer = [], make_trainer(small_llama(), tmp_path, eval_strategy="steps", eval_steps=1)
    trainer.preprocess_logits_for_metrics = lambda logits, _: dtypes.append(logits.dtype) or logits
    trainer.compute_metrics = lambda _: {}
    trainer.add_callback(Looking())
    trainer.train()
    assert dtypes == [torch.float32] * 4 * STEPS
    assert "compute_loss" not in vars(trainer)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    assert torch.equal(pickle.loads(pickle.dumps(model))(**probe()).logits, model(**probe()).logits)


def test_a_call_that_fails_before_the_model_leaves_it_whole(tmp_path):
    class Failing(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            with pytest.raises(TypeError):
                trainer.compute_loss(model, None)
            dtypes.append(model(**probe()).logits.dtype)

    dtypes, trainer = [], make_trainer(small_llama(), tmp_path)
    trainer.add_callback(Failing())
    trainer.train()
    assert dtypes == [torch.float32] * STEPS
