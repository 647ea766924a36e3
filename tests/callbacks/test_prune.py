"""The "prune" recipe in both trainers."""

import collections
import copy
import functools
import importlib.util
import warnings

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback, Sparse24Warning
from lightning_sp24.pruning.budget import CALIBRATION_STEPS
from lightning_sp24.pruning.in_run import calibration
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import HuggingFaceRun, logits, small_llama
from tests.callbacks.test_keep import pruned_llama, with_lora, zeros
from tests.models import standing_still

MOVING = [Phase(3, mask_interval=2), Phase(7, "dense", mask_interval=None)]


def uneven_llama():
    """As in a pretrained model, some inputs are far larger than others."""
    model = small_llama()
    model.model.layers[0].post_attention_layernorm.weight.data = torch.randn(32).mul(1.5).exp()
    return model


def is_rowwise_24(weight):
    return bool(((weight != 0).unflatten(1, (-1, 4)).sum(2) == 2).all())


def is_pruned(model):
    return all(map(is_rowwise_24, models.mlp_weights(model).values()))


@pytest.fixture
def grams(monkeypatch):
    """Each layer's Gram matrix at the moment of pruning."""
    found, prune = {}, calibration.Calibration.prune

    def record(self):
        saved = self.save()
        found.update({name: saved.grams[source][0] for name, source in saved.sources.items()})
        prune(self)

    monkeypatch.setattr(calibration.Calibration, "prune", record)
    return found


@pytest.mark.parametrize("pattern", [None, "transposable"])
def test_it_keeps_the_outputs_better_than_magnitude(make_run, device, pattern, tmp_path):
    dense, naive = uneven_llama(), uneven_llama()
    for weight in models.mlp_weights(naive).values():
        weight.data *= oracle.mask_for(weight, pattern or "rowwise")
    options = {"optimizer": standing_still, "recipe": "prune", "pattern": pattern}
    model = make_run(uneven_llama(), tmp_path, 4, device, **options).fit().model

    assert is_pruned(model)
    assert runs.is_24(model) == (pattern == "transposable")
    error, naive_error = ((logits(it) - logits(dense)).norm() for it in (model, naive))
    assert error < (0.8 if pattern else 0.6) * naive_error
    assert list(map(type, model.modules())) == list(map(type, dense.modules()))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_momentum_does_not_refill_the_zeros(make_run, tmp_path):
    run = make_run(uneven_llama(), tmp_path, 8, recipe="prune").fit()
    first = run.load_plainly(run.checkpoint(3))
    assert is_pruned(first)
    oracle.assert_same(zeros(run.model), zeros(first))
    assert not logits(run.model).equal(logits(first))


def test_a_moving_mask_weighs_the_inputs_too(make_run, tmp_path):
    model, live = uneven_llama(), {}
    weight = model.model.layers[0].mlp.up_proj.weight

    def note(step):
        live[step] = runs.unmasked(weight)

    run = make_run(model, tmp_path, 6, "cpu", note, recipe="prune", schedule=MOVING).fit()
    layers = run.state(run.checkpoint(6))["layers"]
    (norms,) = (it["input_norms"] for name, it in layers.items() if name.endswith("up_proj"))
    assert torch.equal(weight != 0, oracle.rowwise_mask(live[5] * norms))
    assert not torch.equal(weight != 0, oracle.rowwise_mask(live[5]))


@pytest.mark.parametrize("schedule", [None, MOVING])
def test_resuming_is_exact_before_during_and_after_calibration(
    make_run, device, schedule, tmp_path
):
    options = {"recipe": "prune", "schedule": schedule}
    whole = make_run(uneven_llama(), tmp_path, 8, device, **options).fit()
    for step in (1, 2, 3, 4) if schedule else (1,):
        resumed = make_run(small_llama(), tmp_path / str(step), 8, device, **options)
        resumed.fit(whole.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))
        runs.assert_same_state(*(it.state(it.checkpoint(8)) for it in (resumed, whole)))
    collected = whole.state(whole.checkpoint(2))["calibration"]
    assert (len(collected["sources"]), len(collected["grams"])) == (6, 5)  # gate and up share


def test_a_checkpoint_of_a_dense_run_is_calibrated_first(make_run, tmp_path, capsys):
    dense = make_run(uneven_llama(), tmp_path, 4, dense=True).fit()
    run = make_run(small_llama(), tmp_path / "b", 8, recipe="prune").fit(dense.checkpoint(4))
    assert [is_pruned(run.load_plainly(run.checkpoint(step))) for step in (6, 7)] == [False, True]


def test_a_damaged_calibration_is_refused(make_run, tmp_path):
    run = make_run(small_llama(), tmp_path, 2, recipe="prune").fit()
    run.edit_state(run.checkpoint(1), lambda state: state["calibration"]["grams"].popitem())
    with pytest.raises(ValueError, match="damaged: its calibration"):
        make_run(small_llama(), tmp_path / "b", 2, recipe="prune").fit(run.checkpoint(1))


def test_format_1_is_still_read(make_run, tmp_path):
    def downgrade(state):
        state["format"] = 1
        del state["calibration"], state["checksum"]
        for entry in state["layers"].values():
            del entry["input_norms"], entry["kept"]

    whole = make_run(small_llama(), tmp_path, 3).fit()
    whole.edit_state(whole.checkpoint(1), downgrade)
    resumed = make_run(small_llama(), tmp_path / "b", 3).fit(whole.checkpoint(1))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_very_short_runs_end_24(make_run, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", Sparse24Warning)
        warnings.filterwarnings("ignore", ".*but no speed-up")
        assert is_pruned(make_run(small_llama(), tmp_path, 2, recipe="prune").fit().model)
    with pytest.warns(Sparse24Warning, match="pruned by magnitude"):
        assert is_pruned(make_run(small_llama(), tmp_path, 1, recipe="prune").fit().model)


def test_a_layer_that_is_never_called_is_said_to_stay_dense(tmp_path):
    model = small_llama()
    model.spare = models.mlp().requires_grad_(False)
    with pytest.warns(Sparse24Warning) as caught:
        HuggingFaceRun(model, tmp_path, 4, recipe="prune", layers=["*.mlp", "spare"]).fit()
    messages = " ".join(str(warning.message) for warning in caught)
    assert "spare.0, spare.2. Each stays dense" in messages
    assert "magnitude" not in messages
    assert model.spare[0].weight.all()


def test_a_run_of_unknown_length_prunes_after_calibrating():
    module, callback = models.LanguageModule(small_llama()), Sparse24Callback(recipe="prune")
    trainer = models.lightning_trainer([callback], max_steps=-1, max_epochs=1)
    trainer.fit(module, (batch for batch in models.loader()))
    assert is_pruned(module.model)
    assert {it.calls for it in callback.report().converted} == {16 - CALIBRATION_STEPS}


def test_weights_that_are_24_are_kept(make_run, tmp_path):
    model = pruned_llama(only="up_proj")
    before = model.model.layers[0].mlp.up_proj.weight == 0
    mlp = make_run(model, tmp_path, 4, recipe="prune").fit().model.model.layers[0].mlp
    assert torch.equal(mlp.up_proj.weight == 0, before)
    assert is_rowwise_24(mlp.down_proj.weight)


def test_a_frozen_base_is_pruned_and_resumes_exactly(make_run, tmp_path, recwarn):
    whole = make_run(with_lora(uneven_llama()), tmp_path, 4, recipe="prune").fit()
    assert is_rowwise_24(whole.model.base_model.model.model.layers[0].mlp.up_proj.weight)
    for step in (1, 3):
        resumed = make_run(with_lora(uneven_llama()), tmp_path / "b", 4, recipe="prune")
        resumed.fit(whole.checkpoint(step))
        oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(("budget", "message"), [(60_000, "blocks of up to 64"), (0, "Wanda")])
def test_it_says_when_memory_is_short(budget, message, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_memory_budget", lambda device: budget)
    with pytest.warns(Sparse24Warning, match=message):
        assert is_pruned(HuggingFaceRun(small_llama(), tmp_path, 3, recipe="prune").fit().model)


# ---- What calibration sees ----


def padded_examples(with_decoder=False):
    examples = []
    for index, example in enumerate(models.token_examples(16)):
        ids, places = example["input_ids"], torch.arange(16)
        real = places < 5 + index % 7
        labelled = places < 12 - index % 5 if with_decoder else real & (places > 1)
        labels = ids.where(labelled, -100)
        examples.append({"input_ids": ids, "attention_mask": real.long(), "labels": labels})
    return examples


def assert_grams(grams, model, examples, tokens_of, tolerance=1e-4):
    """`tokens_of(name, batch)` says which tokens should have counted."""
    expected = collections.defaultdict(int)

    def add(name, rows):
        rows = rows.detach().flatten(0, -2).double()
        expected[name] += rows.T @ rows

    def watch(name, _, args, output):
        add(name, args[0][tokens_of(name, batch)])
        output.register_hook(lambda grad: add(f"{name}:outputs", grad))

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(functools.partial(watch, name))
    for batch in models.loader(examples):
        model(**batch).loss.backward()
    assert 2 * sum(name.endswith(":outputs") for name in grams) == len(grams) > 0
    for name, gram in grams.items():
        wanted = expected[name if name in expected else name.removeprefix("model.")]
        limit = tolerance
        if name.endswith(":outputs"):  # each trainer has its own way of weighing a step's batches
            gram, wanted, limit = gram / gram.trace(), wanted / wanted.trace(), 0.2
        assert (gram - wanted).norm() <= limit * wanted.norm(), name


def fit(trainer, model, examples, folder, device="cpu", **options):
    """Calibrates on all 16 examples, in two steps of two batches, evaluating after each."""
    options |= {"recipe": "prune", "schedule": [Phase(2)]}
    if trainer == "lightning":
        extra = {"accumulate_grad_batches": 2, "val_check_interval": 1, "limit_val_batches": 1}
        models.lightning_trainer([Sparse24Callback(**options)], device, max_steps=8, **extra).fit(
            models.LanguageModule(model, standing_still), models.loader(examples), models.loader()
        )
    else:
        extra = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
        callbacks = [Sparse24TrainerCallback(**options)]
        run = models.hf_trainer(
            model, callbacks, folder, device, standing_still, max_steps=8, **extra
        )
        run.train_dataset, run.eval_dataset = examples, models.token_examples(4)
        run.train()


@pytest.mark.parametrize(
    ("trainer", "variant"),
    [
        ("lightning", "eval mode"),
        ("lightning", "reentrant"),
        ("lightning", "checkpointed around compiled blocks"),
        ("huggingface", "checkpointed"),
        ("huggingface", "compiled and checkpointed"),
    ],
)
def test_each_real_training_token_counts_once(trainer, variant, device, grams, tmp_path):
    model, examples = uneven_llama(), padded_examples()
    model.config.use_cache = False
    model.train(variant != "eval mode")
    if "checkpointed" in variant or variant == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    if "compiled" in variant:
        torch.compiler.reset()
        model.disable_input_require_grads()  # which would break the graph
        backend = "aot_eager" if device == "cpu" else "inductor"
        compiled = model.model.layers[0].mlp if "blocks" in variant else model.model
        # That package's wrapper of attention sets a global, which no checkpointed graph may do.
        is_one_graph = "blocks" in variant or not importlib.util.find_spec("kernels")
        compiled.compile(backend=backend, fullgraph=is_one_graph)
    fit(trainer, model, examples, tmp_path, device)
    assert is_pruned(model)
    tolerance = 1e-4 if device == "cpu" else 0.02
    assert_grams(grams, uneven_llama(), examples, lambda _, b: b["attention_mask"] > 0, tolerance)


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=models.VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    sizes = {f"{side}_{key}": it for side in ("encoder", "decoder") for key, it in sizes.items()}
    config = transformers.BartConfig(vocab_size=models.VOCABULARY, d_model=16, dropout=0.0, **sizes)
    return transformers.BartForConditionalGeneration(config)


@pytest.mark.parametrize("make_model", [t5, bart])
def test_an_encoder_and_a_decoder_have_their_own_padding(make_model, grams, tmp_path):
    def tokens_of(name, batch):
        crossing = ("EncDecAttention.k", "EncDecAttention.v", "er_attn.k_proj", "er_attn.v_proj")
        from_encoder = "encoder." in name or name.endswith(crossing)
        return batch["attention_mask"] > 0 if from_encoder else batch["labels"] != -100

    model, examples = make_model(), padded_examples(with_decoder=True)
    dense = copy.deepcopy(model)
    fit("huggingface", model, examples, tmp_path, layers="all")
    assert len(grams) == 2 * 16
    assert_grams(grams, dense, examples, tokens_of)


class Encoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def training_step(self, batch):
        inputs, padding = batch
        return self.encoder(inputs.transpose(0, 1), None, padding).mean()

    def configure_optimizers(self):
        return standing_still(self.parameters())


def test_torchs_own_padding_masks_are_read(grams):
    module, inputs, padding = Encoder(), torch.randn(4, 4, 8), torch.ones(4, 4).triu(1).bool()
    seen = []
    module.encoder.layers[0].linear1.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    trainer = models.lightning_trainer([Sparse24Callback(recipe="prune")], max_steps=2)
    trainer.fit(module, DataLoader([(inputs, padding)], batch_size=None))
    rows = seen[0].transpose(0, 1)[~padding]
    torch.testing.assert_close(grams["encoder.layers.0.linear1"], rows.T @ rows)


def test_tokens_that_overflowed_are_left_out(grams):
    class Skipping(Encoder):
        def training_step(self, batch):
            return self.encoder.layers[0].linear1(batch).sum()

        def on_before_optimizer_step(self, optimizer):
            optimizer.zero_grad()  # as a GradScaler would skip the step

    module, inputs = Skipping(), torch.randn(32, 8)
    inputs[0, 3], inputs[1, 5] = torch.inf, torch.nan
    callback = Sparse24Callback(recipe="prune", layers="*.linear1")
    models.lightning_trainer([callback], max_steps=2).fit(module, DataLoader(inputs, 32))
    torch.testing.assert_close(grams["encoder.layers.0.linear1"], inputs[2:].T @ inputs[2:])
    assert module.encoder.layers[0].linear1.weight.isfinite().all()
