"""The "prune" recipe's refitting of whole MLPs, in both trainers."""

import functools

import pytest
import torch
import transformers

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Warning
from lightning_sp24.pruning.in_run import calibration
from lightning_sp24.pruning.solve import descent, mlp_samples, mlp_solver
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import HuggingFaceRun, small_llama
from tests.callbacks.test_keep import with_lora
from tests.callbacks.test_prune import fit, is_pruned, padded_examples
from tests.models import standing_still

OPTIONS = {"recipe": "prune", "schedule": [Phase(2)]}


def narrow_llama():
    """Two steps bring enough tokens to refit it."""
    return small_llama(intermediate_size=20)


def mlp_inputs(model, ids):
    seen = []
    mlp = model.model.layers[0].mlp
    with mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        model(ids)
    return seen[0]


@pytest.mark.parametrize("pattern", ["rowwise", "transposable"])
@pytest.mark.parametrize("hidden", [80, 75])
def test_it_keeps_an_mlps_outputs_better_than_pruning_its_layers(
    pattern, hidden, device, monkeypatch, capsys
):
    ids = torch.randint(models.VOCABULARY, (256, 16))
    examples = [{"input_ids": row, "labels": row} for row in ids[:160]]
    dense = small_llama(intermediate_size=hidden)
    unseen = mlp_inputs(dense, ids[160:]).double()
    wanted = dense.model.layers[0].mlp.double()(unseen)

    def error():
        module = models.LanguageModule(small_llama(intermediate_size=hidden), standing_still)
        callback = Sparse24Callback(recipe="prune", pattern=pattern, schedule=[Phase(20)])
        trainer = models.lightning_trainer([callback], device, max_steps=100, max_epochs=1)
        trainer.fit(module, torch.utils.data.DataLoader(examples, batch_size=7))
        for weight in models.mlp_weights(module.model).values():
            assert (weight != 0).float().mean() < 0.52
            assert oracle.is_24_both_ways(weight) == (pattern == "transposable")
        return (module.model.model.layers[0].mlp.double()(unseen) - wanted).square().sum()

    refitted = error()
    assert "refitted 3 of them" in capsys.readouterr().out
    monkeypatch.setattr(mlp_samples, "_SAMPLE_BYTES", 0)
    assert refitted < 0.7 * error()
    assert "refitted 0 of them" in capsys.readouterr().out


def test_resuming_is_exact(make_run, device, tmp_path, capsys):
    whole = make_run(narrow_llama(), tmp_path, 8, device, **OPTIONS).fit()
    assert "refitted 3 of them" in capsys.readouterr().out
    for step in (1, 2):
        resumed = make_run(narrow_llama(), tmp_path / str(step), 8, device, **OPTIONS)
        resumed.fit(whole.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_format_2_resumes_without_samples(make_run, tmp_path, capsys):
    def downgrade(state):
        state["format"] = 2
        del state["calibration"]["samples"], state["checksum"]

    whole = make_run(narrow_llama(), tmp_path, 8, **OPTIONS).fit()
    whole.edit_state(whole.checkpoint(2), downgrade)
    resumed = make_run(narrow_llama(), tmp_path / "b", 8, **OPTIONS).fit(whole.checkpoint(2))
    assert is_pruned(resumed.model)
    assert "pruned 3 layers by calibration" in capsys.readouterr().out.split("The plan")[-1]


def test_damaged_samples_are_refused(make_run, tmp_path):
    def damage(state):
        samples = state["calibration"]["samples"]
        samples.update({name: rows[:, 1:] for name, rows in samples.items()})

    run = make_run(narrow_llama(), tmp_path, 4, **OPTIONS).fit()
    run.edit_state(run.checkpoint(2), damage)
    with pytest.raises(ValueError, match="damaged: its calibration"):
        make_run(narrow_llama(), tmp_path / "b", 4, **OPTIONS).fit(run.checkpoint(2))


@pytest.mark.parametrize(
    ("trainer", "compiled"), [("lightning", False), ("huggingface", False), ("huggingface", True)]
)
def test_the_sample_is_the_real_training_tokens(trainer, compiled, monkeypatch, tmp_path):
    samples, model, examples = [], narrow_llama(), padded_examples()

    def note(mlp, layers, biases, rows, steps):
        samples.append(rows)

    monkeypatch.setattr(mlp_solver, "refit", note)
    monkeypatch.setattr(mlp_solver, "_TOKENS_PER_INPUT", 1)
    if compiled:
        torch.compiler.reset()
        model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    fit(trainer, model, examples, tmp_path)
    batch = torch.utils.data.default_collate(examples)
    expected = mlp_inputs(narrow_llama(), batch["input_ids"])[batch["attention_mask"] > 0]
    torch.testing.assert_close(samples, [expected], rtol=0.01, atol=1e-4)


def test_a_fit_that_does_not_help_is_dropped(monkeypatch, tmp_path):
    def weights():
        return runs.weights(HuggingFaceRun(narrow_llama(), tmp_path, 8, **OPTIONS).fit().model)

    def ruined(start, *_):
        return {name: weight * factor for name, weight in start.items()}

    monkeypatch.setattr(mlp_solver, "_regress_last", lambda last, *_: last.sparse * factor)
    monkeypatch.setattr(descent, "descend", ruined)
    with monkeypatch.context() as patch:
        patch.setattr(mlp_solver, "refit", lambda *_: None)
        expected = weights()
    for factor in (-1.0, torch.nan):  # noqa: B007
        oracle.assert_same(weights(), expected)


def test_a_run_that_is_interrupted_while_pruning_prunes_again(monkeypatch, tmp_path, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    def two_layers():
        return models.llama(intermediate_size=20)

    run = runs.LightningRun(two_layers(), tmp_path, 8, **OPTIONS)
    monkeypatch.setattr(mlp_solver, "refit", interrupt)
    with pytest.raises(SystemExit):
        run.fit()
    monkeypatch.undo()
    run.trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    resumed = runs.LightningRun(two_layers(), tmp_path / "b", 8, **OPTIONS)
    assert is_pruned(resumed.fit(tmp_path / "stopped.ckpt").model)
    assert "pruned 6 layers by calibration" in capsys.readouterr().out


def test_a_compiled_forward_is_not_compiled_for_the_copy(tmp_path, capsys):
    graphs, model = [], narrow_llama()
    mlp = model.model.layers[0].mlp
    forward = torch.compile(type(mlp).forward, backend=lambda it, _: graphs.append(it) or it)
    mlp.__class__ = type("Compiled", (type(mlp),), {"forward": forward})
    torch.compiler.reset()
    HuggingFaceRun(model, tmp_path, 8, **OPTIONS).fit()
    assert "refitted 3 of them" in capsys.readouterr().out
    assert len(graphs) == 2  # dense, then sparse


def test_a_frozen_mlp_beside_adapters_is_refitted(make_run, tmp_path, capsys, recwarn):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(narrow_llama(), peft.LoraConfig(target_modules=["q_proj"]))
    make_run(model, tmp_path, 8, **OPTIONS).fit()
    assert "refitted 3 of them" in capsys.readouterr().out


def test_an_mlp_with_adapters_is_pruned_by_layer(make_run, tmp_path, capsys, recwarn):
    make_run(with_lora(narrow_llama()), tmp_path, 8, **OPTIONS).fit()
    assert "refitted 0 of them" in capsys.readouterr().out


def test_too_little_memory_leaves_the_layers_pruned_and_warns(monkeypatch, tmp_path, capsys):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(mlp_solver, "refit", exhaust)
    with pytest.warns(Sparse24Warning, match="could not refit .*OutOfMemory"):
        assert is_pruned(HuggingFaceRun(narrow_llama(), tmp_path, 8, **OPTIONS).fit().model)
    monkeypatch.setattr(calibration, "_memory_budget", lambda device: 0)
    with pytest.warns(Sparse24Warning, match="Wanda"):
        run = HuggingFaceRun(narrow_llama(), tmp_path / "b", 8, **OPTIONS).fit()
    assert not run.state(run.checkpoint(2))["calibration"]["samples"]


@pytest.mark.parametrize(
    ("is_patched", "reason"), [(True, "wrapped forward"), (False, "too few tokens")]
)
def test_an_mlp_that_is_not_refitted_is_named_with_the_reason(is_patched, reason, tmp_path, capsys):
    mlp = (model := runs.small_llama()).model.layers[0].mlp
    if is_patched:
        mlp.forward = functools.partial(mlp.forward)
    runs.HuggingFaceRun(model, tmp_path, 3, recipe="prune", save_every=100).fit()
    (line,) = (it for it in capsys.readouterr().out.splitlines() if it.startswith("Not refitted"))
    assert reason in line
    assert "mlp.gate_proj" in line


def test_berts_split_mlp_is_refitted(make_run, tmp_path, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=models.VOCABULARY, num_hidden_layers=1, **sizes)
    model = make_run(transformers.BertForMaskedLM(config), tmp_path, 8, **OPTIONS).fit().model
    assert "refitted 2 of them" in capsys.readouterr().out
    assert oracle.rows_are_24(model.bert.encoder.layer[0].output.dense.weight)
