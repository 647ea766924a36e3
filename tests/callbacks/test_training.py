"""Both callbacks through their real trainers."""

import copy
import csv

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback, Sparse24Warning
from tests import models, oracle
from tests.callbacks import runs

KEYS = {
    f"sp24/{key}"
    for key in ("enabled", "phase", "sparsity", "model_sparsity", "kept_energy", "flip_rate")
} | {"sp24/sparse_flops", "sp24/gradient_dropped_energy"}


@pytest.fixture(params=["lightning", "huggingface"])
def fit(request, tmp_path):
    """Trains a model through one of the trainers, and returns the callback."""

    def run(
        model, device="cpu", steps=6, accumulate=1, clip=0.0, optimizer=models.adamw, **options
    ):
        if request.param == "lightning":
            callback = Sparse24Callback(**options)
            models.lightning_trainer(
                [callback],
                device,
                max_steps=steps,
                accumulate_grad_batches=accumulate,
                gradient_clip_val=clip,
            ).fit(models.LanguageModule(model.train(), optimizer), models.loader())
        else:
            callback = Sparse24TrainerCallback(**options)
            models.hf_trainer(
                model,
                [callback],
                tmp_path,
                device,
                optimizer,
                max_steps=steps,
                gradient_accumulation_steps=accumulate,
                max_grad_norm=clip,
            ).train()
        return callback

    return run


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def train_by_hand(model, plan, pattern, accumulate, clip):
    """Masked dense training. Each step of `plan` is None for dense, or (refresh, ste, decay)."""
    weights, optimizer = models.mlp_weights(model), sgd(model.parameters())
    owners = {name: model.get_submodule(name) for name in weights}
    batches, masks, flips = iter(models.loader()), {}, 0
    for step in plan:
        refresh, ste, decay = step or (False, True, 0.0)
        if refresh:
            fresh = {name: oracle.mask_for(w, pattern) for name, w in weights.items()}
            flips = sum((fresh[name] != masks[name]).sum().item() for name in masks)
            masks = fresh
        effective = copy.deepcopy(model)
        for name, weight in models.mlp_weights(effective).items():
            weight.data *= masks[name] if step else 1
        for _ in range(accumulate):
            (effective(**next(batches)).loss / accumulate).backward()
        for parameter, twin in zip(model.parameters(), effective.parameters(), strict=True):
            parameter.grad = twin.grad
        grads = {
            name: layer.weight.grad if isinstance(layer, nn.Linear) else layer.weight.grad.t()
            for name, layer in owners.items()
        }
        for name in () if ste else grads:
            grads[name] *= masks[name]
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for name in grads if decay else ():
            grads[name] += decay * ~masks[name] * weights[name].detach()
        optimizer.step()
        optimizer.zero_grad()
    energy = sum(w.square().sum() for w in weights.values())
    for name, weight in weights.items():
        weight.data *= masks[name]
    kept_energy = sum(w.square().sum() for w in weights.values()) / energy
    return flips / sum(w.numel() for w in weights.values()), kept_energy.item()


@pytest.mark.parametrize(
    ("make", "pattern", "last_interval"),
    [(models.llama, "transposable", None), (models.gpt2, "rowwise", 2)],
)
def test_a_whole_schedule_equals_masked_dense_training(fit, make, pattern, last_interval):
    schedule = [
        Phase(1, mask_interval=2, masked_decay=0.05),
        Phase(4, "sparse"),
        Phase(0.75, "dense", mask_interval=last_interval),
    ]
    plan = [None, (True, True, 0.05), (False, True, 0.05), (True, True, 0.05)]
    plan += [(True, False, 0)] * 2 + [(bool(last_interval), False, 0), (False, False, 0)]
    model = make()
    expected = copy.deepcopy(model)
    flip_rate, kept_energy = train_by_hand(expected, plan, pattern, accumulate=2, clip=0.5)

    callback = fit(
        model, steps=8, accumulate=2, clip=0.5, optimizer=sgd, schedule=schedule, pattern=pattern
    )
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    pruned = sum(weight.numel() for weight in models.mlp_weights(model).values()) / 2
    assert flip_rate > 0
    assert callback.stats == pytest.approx(
        {
            "sp24/enabled": 1,
            "sp24/phase": 2,
            "sp24/sparsity": 0.5,
            "sp24/model_sparsity": pruned / model.num_parameters(),
            "sp24/kept_energy": kept_energy if last_interval else 1,  # frozen masks hold nothing
            "sp24/flip_rate": flip_rate,
            "sp24/sparse_flops": 2 / 3 if pattern == "transposable" else 1 / 3,
            "sp24/gradient_dropped_energy": 0,
        },
        rel=1e-5,
    )
    assert list(callback.layer_stats) == [layer.name for layer in callback.report().converted]


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_the_default_learns_and_leaves_a_plain_24_model(fit, device, make, capsys):
    model, batch = make(), next(iter(models.loader()))
    before, classes = model(**batch).loss, list(map(type, model.modules()))
    callback = fit(model, device, steps=30)
    assert model.cpu()(**batch).loss < before / 2
    assert all(map(oracle.is_24_both_ways, models.mlp_weights(model).values()))
    assert list(map(type, model.modules())) == classes
    backend = {"cpu": "reference", "cuda": "native"}[device]
    assert {(layer.backend, layer.calls) for layer in callback.report().converted} == {
        (backend, 26)
    }
    printed = capsys.readouterr().out
    assert printed.count("layers are selected") == printed.count("warm-up until step 4,") == 1


def test_speedup_ends_dense(fit, device):
    model = models.llama()
    callback = fit(model, device, steps=10, recipe="speedup")
    assert all(weight.all() for weight in models.mlp_weights(model).values())
    assert {layer.calls for layer in callback.report().converted} == {9}
    assert (callback.stats["sp24/phase"], callback.stats["sp24/sparsity"]) == (0, 0)
    assert callback.stats.keys() == KEYS


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_recomputation_packs_no_weight_again_and_none_is_stale(fit, device, reentrant, packs):
    model = models.llama()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def check(layer, args, output):
        with torch.no_grad():
            expected = F.linear(args[0], layer.weight * oracle.optimal_mask(layer.weight))
        torch.testing.assert_close(output, expected, rtol=0.02, atol=1e-3)

    model.model.layers[0].mlp.up_proj.register_forward_hook(check)
    fit(model, device, steps=4, accumulate=3)  # the fused optimizer moves no version counter
    if device == "cpu":  # a GPU replays its launches. The first call shows that it recomputes.
        assert len(packs) == (4 * 3 + (reentrant is not None)) * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["*.mpl.*"]}, "matches no linear layer"),
        ({"schedule": [Phase(6)]}, "the run has 6 optimizer steps"),
        ({"backend": "native"}, "cannot run"),
    ],
)
def test_a_run_that_cannot_be_sparse_fails_before_the_first_step(fit, options, message):
    model = models.llama()
    before = copy.deepcopy(model)
    with pytest.raises((ValueError, RuntimeError), match=message):
        fit(model, **options)
    oracle.assert_same(model.state_dict(), before.state_dict())
    assert list(map(type, model.modules())) == list(map(type, before.modules()))


@pytest.mark.parametrize("callback_class", [Sparse24Callback, Sparse24TrainerCallback])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "speed"}, "Did you mean 'speedup'"),
        ({"schedule": Phase(0)}, "list of Phase"),
        ({"pattern": "columnwise"}, "'rowwise'"),
        ({"layers": 3}, "glob patterns"),
        ({"backend": "cuda"}, "'native'"),
        ({"log_every_n_steps": 0}, "positive int"),
    ],
)
def test_the_constructor_checks_its_options(callback_class, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        callback_class(**options)


def llama_with_a_fused_mlp():
    model = models.llama()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: F.linear(mlp.gate_proj(x) * mlp.up_proj(x), mlp.down_proj.weight)
    return model, mlp


def test_a_bypassed_layer_is_reported_and_never_pruned(fit):
    model, mlp = llama_with_a_fused_mlp()
    with pytest.warns(Sparse24Warning, match=r"not called.*0\.mlp\.down_proj"):
        fit(model)
    assert mlp.down_proj.weight.all()
    assert oracle.is_24_both_ways(mlp.up_proj.weight)


def test_a_run_in_which_no_layer_is_called_fails(fit):
    model, mlp = llama_with_a_fused_mlp()
    with pytest.raises(RuntimeError, match="No converted layer was called"):
        fit(model, layers="*.0.mlp.down_proj")
    assert mlp.down_proj.weight.all()


def tensorboard_steps(folder, tag):
    (events,) = folder.rglob("events.out.*")
    return [scalar.step for scalar in EventAccumulator(str(events)).Reload().Scalars(tag)]


@pytest.mark.parametrize(("interval", "steps"), [(None, [1, 3, 5]), (4, [3, 5])])
def test_statistics_reach_lightnings_loggers(tmp_path, interval, steps):
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path, name="board")]
    callback = Sparse24Callback(log_every_n_steps=interval)
    models.lightning_trainer(
        [callback], logger=loggers, log_every_n_steps=2, accumulate_grad_batches=2
    ).fit(models.LanguageModule(models.llama()), models.loader())

    with next(tmp_path.rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == steps
    assert {key: float(rows[-1][key]) for key in KEYS} == callback.stats
    assert tensorboard_steps(tmp_path, "sp24/flip_rate") == steps


@pytest.mark.parametrize(("interval", "steps"), [(None, [2, 4, 6, 7]), (3, [3, 6, 7])])
def test_statistics_reach_the_hf_trainers_loggers(tmp_path, interval, steps):
    callback = Sparse24TrainerCallback(log_every_n_steps=interval)
    trainer = models.hf_trainer(
        models.llama(), [callback], tmp_path, max_steps=7, logging_steps=2, report_to="tensorboard"
    )
    trainer.train()
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if entry.keys() >= KEYS] == steps
    assert [entry["step"] for entry in history if "loss" in entry] == [2, 4, 6]
    assert tensorboard_steps(tmp_path, "train/sp24/flip_rate") == steps


def test_the_final_model_is_the_last_one_evaluated(tmp_path):
    module = models.LanguageModule(models.llama())
    trainer = models.lightning_trainer([Sparse24Callback()], val_check_interval=3)
    trainer.validate(module, models.loader())  # under inference mode, which must leave no trace
    trainer.fit(module, models.loader(), models.loader())
    last = trainer.callback_metrics["val_loss"].item()
    assert trainer.validate(module, models.loader())[0]["val_loss"] == last

    callbacks = [Sparse24TrainerCallback()]
    trainer = models.hf_trainer(
        models.llama(), callbacks, tmp_path, eval_strategy="steps", eval_steps=3
    )
    trainer.train()
    assert trainer.state.log_history[-2]["eval_loss"] == trainer.evaluate()["eval_loss"]


def test_a_schedule_under_speedup_turns_dense_from_the_masked_weights(make_run, device, tmp_path):
    model, seen = runs.small_llama(), {}

    def still(parameters):
        return torch.optim.SGD(parameters, lr=0.0)

    def look(step):
        seen[step] = runs.logits(model)

    options = {"recipe": "speedup", "schedule": [Phase(1), Phase(5, enabled=False)]}
    run = make_run(model, tmp_path, 10, device, look, still, **options).fit()
    assert run.callback.stats["sp24/sparsity"] == 0
    assert runs.is_24(model)
    torch.testing.assert_close(seen[10], seen[5], rtol=0.02, atol=2e-3)
    assert not torch.allclose(seen[5], seen[1], rtol=0.02, atol=2e-3)


def test_the_speedup_recipe_resumes_exactly_into_its_dense_tail(make_run, tmp_path):
    unbroken = make_run(runs.small_llama(), tmp_path / "a", 10, recipe="speedup").fit()
    for step in (5, 6):
        resumed = make_run(runs.small_llama(), tmp_path / f"b{step}", 10, recipe="speedup")
        resumed.fit(unbroken.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(unbroken.model))
