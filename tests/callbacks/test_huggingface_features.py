"""The HuggingFace callback with the Trainer's other features, and with its subclasses."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import IterableDataset

from lightning_sp24 import Phase, Sparse24TrainerCallback
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import HuggingFaceRun, small_llama

SCHEDULE = [Phase(1, mask_interval=2, masked_decay=0.05), Phase(4, "sparse")]


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    """It keeps precision and compilation settings for the whole process."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.2)


def train(folder, device="cpu", optimizer=sgd, prepare=None, schedule=SCHEDULE, **overrides):
    callback = Sparse24TrainerCallback(schedule=schedule)
    trainer = models.hf_trainer(small_llama(), [callback], folder, device, optimizer, **overrides)
    if prepare:
        prepare(trainer)
    trainer.train()
    return runs.weights(trainer.model), callback


def assert_alike(actual, expected, exact):
    """Where the arithmetic is in 16 bits, a few near ties between masks can fall otherwise."""
    for name, weight in expected.items():
        close = torch.isclose(actual[name], weight, atol=1e-5 if exact else 2e-3)
        assert close.float().mean() >= (1 if exact else 0.97), name


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(device, reentrant, tmp_path):
    switch = {"use_reentrant": reentrant}
    recomputed, _ = train(
        tmp_path, device, gradient_checkpointing=True, gradient_checkpointing_kwargs=switch
    )
    assert_alike(recomputed, train(tmp_path, device)[0], exact=True)


def test_torch_compile_equals_eager(device, tmp_path):
    torch.compiler.reset()
    expected, _ = train(tmp_path, device)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    backend = "inductor" if device == "cuda" else "aot_eager"
    saving = {"save_strategy": "steps", "save_steps": 6}
    compiled, callback = train(tmp_path, device, torch_compile_backend=backend, **saving)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert {layer.calls for layer in callback.report().converted} == {5}
    assert_alike(compiled, expected, exact=device == "cpu")
    saved = HuggingFaceRun.load_plainly(tmp_path / "checkpoint-6")
    oracle.assert_same(dict(saved.state_dict()), compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_with_a_grad_scaler_follows_fp32(fused, tmp_path):
    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.2, fused=fused)

    options = {"bf16": False, "max_grad_norm": 1.0, "schedule": [Phase(0, masked_decay=0.5)]}
    half, callback = train(tmp_path, "cuda", optimizer, fp16=True, **options)
    assert {layer.backend for layer in callback.report().converted} == {"native"}
    full, reference = train(tmp_path, "cuda", optimizer, **options)
    assert_alike(half, full, exact=False)
    on_sparse_cores = {"sp24/sparse_flops": 2 / 3}  # which fp32 does not reach
    assert callback.stats == pytest.approx(reference.stats | on_sparse_cores, abs=5e-3)


def test_iterable_data_of_unknown_length(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(models.token_examples())

    streamed, _ = train(tmp_path, prepare=lambda it: setattr(it, "train_dataset", Stream()))
    oracle.assert_same(streamed, train(tmp_path)[0])


def test_seq2seq_trainer_generates_from_the_masked_model(device, tmp_path):
    config = transformers.T5Config(
        vocab_size=models.VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=80,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    )
    args = transformers.Seq2SeqTrainingArguments(
        str(tmp_path),
        max_steps=3,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=3,
        predict_with_generate=True,
        generation_max_length=4,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        report_to=[],
    )
    callback = Sparse24TrainerCallback()
    trainer = transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        args,
        train_dataset=models.token_examples(),
        eval_dataset=models.token_examples(8),
        compute_metrics=lambda result: {"tokens": int(result.predictions.sum())},
        callbacks=[callback],
    )
    trainer.train()
    during, after = trainer.state.log_history[-2], trainer.evaluate()
    assert after["eval_loss"] == pytest.approx(during["eval_loss"], rel=0.01 * (device == "cuda"))
    assert device == "cuda" or after["eval_tokens"] == during["eval_tokens"]
    saved = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "checkpoint-3")
    layers = [saved.get_submodule(layer.name) for layer in callback.report().converted]
    assert [oracle.is_24_both_ways(layer.weight) for layer in layers] == [True] * 4


def test_trl_sft_trainer_trains_and_resumes(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(models.VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = [{"input_ids": row["input_ids"].tolist()} for row in models.token_examples()]

    def run(resume=None):
        args = trl.SFTConfig(
            str(tmp_path), max_steps=6, save_steps=2, use_cpu=True, bf16=False, report_to=[]
        )
        trainer = trl.SFTTrainer(
            small_llama(),
            args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Sparse24TrainerCallback(schedule=SCHEDULE)],
        )
        trainer.train(resume)
        assert trainer.state.log_history[-1]["sp24/sparsity"] == 0.5
        return trainer.model

    whole = run()
    assert all(map(oracle.is_24_both_ways, models.mlp_weights(whole).values()))
    oracle.assert_same(run(str(tmp_path / "checkpoint-2")).state_dict(), whole.state_dict())


def test_a_model_spread_by_device_map_is_refused(tmp_path):
    small_llama().save_pretrained(tmp_path)
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    trainer = transformers.Trainer(
        model, args, train_dataset=models.token_examples(), callbacks=[Sparse24TrainerCallback()]
    )
    with pytest.raises(RuntimeError, match=r"does not support .*device_map"):
        trainer.train()


def test_data_parallel_is_refused(tmp_path):
    def see_two_gpus(trainer):
        trainer.args._n_gpu = 2

    with pytest.raises(RuntimeError, match="does not support DataParallel"):
        train(tmp_path, prepare=see_two_gpus)


def test_two_callbacks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="two Sparse24TrainerCallbacks"):
        train(tmp_path, prepare=lambda it: it.add_callback(Sparse24TrainerCallback()))


def test_a_trainer_that_cannot_be_reached_is_refused(tmp_path):
    trainer = models.hf_trainer(small_llama(), [Sparse24TrainerCallback()], tmp_path)
    with pytest.raises(RuntimeError, match="cannot reach the Trainer"):
        trainer._inner_training_loop(4, trainer.args)


def test_the_plot_reaches_tensorboard(tmp_path):
    pytest.importorskip("matplotlib")
    _, callback = train(tmp_path, logging_strategy="epoch", max_steps=20, report_to="tensorboard")
    (events,) = tmp_path.rglob("events.out.*")
    assert EventAccumulator(str(events)).Reload().Tags()["images"] == ["sp24/history"]
    (energy,) = (axes for axes in callback.plot().axes if "Kept energy" in axes.get_title())
    assert list(energy.lines[0].get_xdata()) == [16, 20]
