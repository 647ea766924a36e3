"""Short runs through the fused blocks, against the same runs without the callback."""

import statistics
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.utils import operations
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_sp24 import Sparse24Callback, Sparse24TrainerCallback
from lightning_sp24.conversion import head
from lightning_sp24.core import function
from tests import models
from tests.callbacks.runs import small_llama
from tests.core.test_mlp import relative_error
from tests.distributed import engines, launch

STEPS, ACCUMULATED, ROWS = 2, 2, 4


class Setting(NamedTuple):
    options: dict
    error: float
    """The largest relative error in any parameter's update."""
    has_lora: bool = False
    recomputes: bool = False
    autocasts: bool = False


SETTINGS = {
    "exact": Setting({"recipe": "dense"}, 1e-4),
    "exact LoRA": Setting({"recipe": "dense"}, 1e-4, has_lora=True, recomputes=True),
    "estimates": Setting({"recipe": "speedup"}, 0.9, recomputes=True, autocasts=True),
    "FP8 LoRA": Setting({"recipe": "speedup", "fp8": "all"}, 0.6, True, True, True),
}


def lora():
    """B is not zero, so the adapters change each weight by about half of its norm."""
    options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(init_lora_weights=False, **options)


def base_model(setting):
    model = small_llama(intermediate_size=96, num_key_value_heads=4, initializer_range=0.1)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model.bfloat16() if setting.has_lora and setting.autocasts else model


def trained_model(setting):
    model = base_model(setting)
    if setting.recomputes:
        model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, lora()) if setting.has_lora else model


def sgd(parameters):
    return torch.optim.SGD([parameter for parameter in parameters if parameter.requires_grad], 0.02)


def in_lightning(engine, setting, options, device, _):
    trainer = engines.lightning_trainer(
        engine,
        device,
        [Sparse24Callback(**options)] if options else [],
        max_steps=STEPS,
        accumulate_grad_batches=ACCUMULATED,
        precision="bf16-mixed" if setting.autocasts else "32-true",
    )
    module = engines.Module(trained_model(setting), sgd, engines.SHARDINGS.get(engine))

    def train():
        trainer.fit(module, DataLoader(models.token_examples(), ROWS))
        return statistics.mean(module.losses)

    return module.model, train


def in_huggingface(engine, setting, options, device, folder):
    callbacks = [Sparse24TrainerCallback(**options)] if options else []
    arguments = {"max_steps": STEPS, "gradient_accumulation_steps": ACCUMULATED}
    model = trained_model(setting)
    trainer = engines.huggingface_trainer(
        engine, model, callbacks, folder, device, sgd, True, bf16=setting.autocasts, **arguments
    )
    return model, lambda: trainer.train().training_loss


def in_trl(method, own_arguments, _, setting, options, device, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(models.VOCABULARY)}, "0")
    (splitter := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="0", eos_token="1"
    )
    parts = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[method]
    texts = (" ".join(map(str, row["input_ids"].tolist())) + " " for row in models.token_examples())
    rows = [{part: next(texts) for part in ("prompt", *parts)} for _ in range(16)]
    extras = {"peft_config": lora()} if setting.has_lora else {}
    if method == "DPO" and not setting.has_lora:  # or else it switches the adapters off
        extras["ref_model"] = small_llama()
    if method == "GRPO":
        extras["reward_funcs"] = lambda completion_ids, **_: [sum(ids) for ids in completion_ids]
        own_arguments = own_arguments | {"beta": 0.1 * setting.has_lora}
    arguments = getattr(trl, f"{method}Config")(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATED,
        gradient_checkpointing=setting.recomputes,
        bf16=setting.autocasts,
        use_cpu=device == "cpu",
        optim="sgd",
        learning_rate=0.02,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to=[],
        **own_arguments,
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model=base_model(setting),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Sparse24TrainerCallback(**options)] if options else [],
        **extras,
    )
    return trainer.model, lambda: trainer.train().training_loss


# At this temperature, no rounding decides which token is drawn.
SAMPLING = {"num_generations": 4, "max_completion_length": 8}
SAMPLING["generation_kwargs"] = {"temperature": 1e4}
TRAINERS = {
    "lightning": in_lightning,
    "huggingface": in_huggingface,
    "SFT": partial(in_trl, "SFT", {}),
    "DPO": partial(in_trl, "DPO", {}),
    "GRPO": partial(in_trl, "GRPO", SAMPLING),
}
WITH_OWN_LOSS = "SFT", "DPO", "GRPO"
HOOKED_HEAD = "huggingface", "fsdp2"
SPREAD = list(product(["lightning", "huggingface"], ["ddp", "fsdp2"], SETTINGS))


def both_runs(trainer, engine, name, device, folder):
    """Without the callback and with it: the mean loss, the updates, and the blocks that ran."""
    setting, runs, convert = SETTINGS[name], [], operations.convert_to_fp32
    setting = setting._replace(autocasts=setting.autocasts or device == "cuda")
    for options in (None, setting.options):
        model, train = TRAINERS[trainer](engine, setting, options, device, folder)
        start = learning_parameters(model)
        with (
            mock.patch.object(function, "eager", wraps=function.eager) as blocks,
            mock.patch.object(head, "token_losses", wraps=head.token_losses) as losses,
            mock.patch.object(operations, "convert_to_fp32", wraps=convert) as conversions,
        ):
            loss = train()
        assert isinstance(next(model.parameters()), DTensor) == (engine == "fsdp2")
        if options and trainer == "huggingface":
            assert not any("logits" in call.args[0] for call in conversions.call_args_list)
        updates = {key: end - start[key] for key, end in learning_parameters(model).items()}
        plans = [call.args[0] for call in blocks.call_args_list]
        shapes = [(len(plan.layers), len(plan.last_layers), len(plan.adapted)) for plan in plans]
        runs.append((loss, updates, shapes, losses.call_count))
    return runs


def learning_parameters(model):
    named = model.named_parameters()
    return {key: engines.whole(parameter) for key, parameter in named if parameter.requires_grad}


def assert_agree(runs, trainer, engine, name, device):
    (expected_loss, expected, *_), (loss, updates, shapes, fused_losses) = runs
    setting, batches = SETTINGS[name], STEPS * ACCUMULATED
    calls = batches * (1 + setting.recomputes)
    for layers, outputs in (3, 1), (3, 3), (1, 1):  # the MLP, and attention's projections
        assert shapes.count((layers, outputs, layers * setting.has_lora)) >= calls
    # A CPU fuses the loss only to take estimates, and accelerate's FSDP2 hooks the head.
    estimates = setting.options["recipe"] == "speedup" and (trainer, engine) != HOOKED_HEAD
    is_fused = (device == "cuda" or estimates) and trainer not in WITH_OWN_LOSS
    assert fused_losses == batches * is_fused
    error = max(setting.error, 0.08 * (device == "cuda"))
    assert loss == pytest.approx(expected_loss, abs=min(error, 0.02))
    for key, update in expected.items():
        assert relative_error(updates[key], update) < error, key
        # Noise hardly moves this, but a gradient that is dropped or scaled does.
        slope = (updates[key] * update).sum() / update.square().sum()
        assert slope == pytest.approx(1, abs=0.35), key


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_one_process_learns_what_the_models_own_code_does(device, trainer, name, tmp_path):
    key = trainer, "single", name
    assert_agree(both_runs(*key, device, tmp_path), *key, device)


def main(root, device, share, _):
    launch.play(root, share, [(key, both_runs, (*key, device, root)) for key in SPREAD])


@pytest.mark.parametrize("key", SPREAD, ids="-".join)
def test_so_do_two_ranks(device, key, tmp_path_factory):
    for runs in launch.play_once(main, device, tmp_path_factory).values(key):
        assert_agree(runs, *key, device)
