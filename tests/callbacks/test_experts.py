"""Stacked experts through both trainers."""

import copy
import itertools
import warnings

import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_sp24 import (
    Phase,
    Sparse24Callback,
    Sparse24Session,
    Sparse24Warning,
    convert,
    restore,
)
from lightning_sp24.pruning.in_run import calibration
from lightning_sp24.training import stacks as stack_rules
from tests import models, oracle
from tests.backends.test_kernels import needs_hopper
from tests.callbacks import runs
from tests.callbacks.runs import SCHEDULE, STEPS, assert_same_state, logits, probe, weights
from tests.mixtures import (
    are_24,
    families,
    masked_copy,
    mixture,
    pruned_by_magnitude,
    sparse_matrices,
    stacks,
    wide_mixture,
)

layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
RATE, DECAY = 0.1, 0.05
CALIBRATED = {"recipe": "prune", "schedule": [Phase(4, mask_interval=2)]}


def fresh(family="mixtral", **overrides):
    torch.manual_seed(0)
    return mixture(family, vocab_size=models.VOCABULARY, **overrides)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=RATE)


def by_hand(model, batches):
    """STE with masked decay, on the model's own code."""
    for batch in batches:
        masked = masked_copy(model).train()
        masked(**batch).loss.backward()
        with torch.no_grad():
            for whole, kept in zip(sparse_matrices(model), sparse_matrices(masked), strict=True):
                whole -= RATE * DECAY * (whole - kept)
            for parameter, shadow in zip(model.parameters(), masked.parameters(), strict=True):
                parameter -= 0 if shadow.grad is None else RATE * shadow.grad
    for whole, kept in zip(sparse_matrices(model), sparse_matrices(masked), strict=True):
        whole *= kept != 0
    return model


@families
def test_a_run_equals_masked_dense_training(make_run, family, tmp_path):
    schedule = [Phase(0, masked_decay=DECAY)]
    options = {"optimizer": sgd, "schedule": schedule, "log_every_n_steps": 1, "save_every": 9}
    run = make_run(fresh(family), tmp_path, 3, **options).fit()
    batches = [probe()] * 3 if make_run is runs.LightningRun else list(models.loader())[:3]
    expected = by_hand(fresh(family), batches)
    torch.testing.assert_close(weights(run.model), weights(expected), rtol=1e-4, atol=1e-5)
    pruned = sum(it.numel() for it in sparse_matrices(expected)) / 2
    assert run.callback.stats["sp24/sparsity"] == 0.5
    assert run.callback.stats["sp24/model_sparsity"] == pruned / expected.num_parameters()
    assert run.callback.summary().is_sparse


@pytest.mark.parametrize("reentrant", [None, False, True], ids="checkpointing={}".format)
def test_accumulated_gradients_are_the_masked_models(reentrant, in_a_run):
    model = fresh(use_cache=False).train()
    masked = masked_copy(model).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run = in_a_run(model)
    for left in reversed(range(3)):
        run.end_batch(ends_step=False)
        run.begin_batch(0, ends_step=not left, measured=False)
        model(**probe()).loss.backward()
        masked(**probe()).loss.backward()
    for ours, theirs in zip(model.parameters(), masked.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@layouts
@pytest.mark.parametrize("ends_step", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_packs_the_last_16_bit_stack_again(device, family, ends_step, dtype, in_a_run):
    model = fresh_and_wide(family).to(device, dtype).train()
    batch = {name: it.to(device) for name, it in probe().items()}
    convert(alone := copy.deepcopy(model))
    session, saved = in_a_run(model, exclude="lm_head"), set()  # a fused loss rounds otherwise
    session.end_batch(ends_step=False)
    session.begin_batch(0, ends_step=ends_step, measured=False)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: saved.add(it.data_ptr()) or it, lambda it: it
    ):
        loss = model(**batch).loss
    is_saved = [it.store.parameter.data_ptr() in saved for it in session.weights.values()]
    assert is_saved == [False, dtype == torch.bfloat16]
    loss.backward()
    alone(**batch).loss.backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def fresh_and_wide(family, **overrides):
    torch.manual_seed(0)
    # With every expert active, rounding cannot send a token elsewhere.
    overrides |= {"vocab_size": models.VOCABULARY, "num_experts_per_tok": 4}
    return wide_mixture(family, **overrides)


@needs_hopper
@pytest.mark.gpu
@families
def test_on_the_kernels_too(make_run, family, tmp_path):
    options = {"optimizer": sgd, "schedule": [Phase(0, masked_decay=DECAY)], "save_every": 9}
    run = make_run(fresh_and_wide(family), tmp_path, 1, "cuda", **options).fit()
    assert {it.backend for it in run.callback.report().converted} == {"native"}
    start = weights(masked_copy(fresh_and_wide(family)))
    found, wanted = weights(run.model), weights(by_hand(fresh_and_wide(family), [probe()]))
    for name, before in start.items():
        change = (wanted[name] - before).norm()
        assert (found[name] - wanted[name]).norm() <= 0.1 * change + 1e-5, name


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["sparse", "speedup", "prune"])
def test_each_recipe_resumes_exactly_on_the_kernels(make_run, recipe, tmp_path):
    def run(folder):
        model = fresh_and_wide("qwen3_moe", num_hidden_layers=2)
        return make_run(model, tmp_path / folder, STEPS, "cuda", recipe=recipe, fp8="all")

    whole = run("whole").fit()
    layers = [it for it in whole.callback.report() if it.experts]
    assert all(it.backend == "native" or it.dense_fp8 for it in layers)
    oracle.assert_same(weights(run("again").fit(whole.checkpoint(4)).model), weights(whole.model))


def test_the_dense_recipe_runs_experts_in_fp8(tmp_path):
    classes = list(map(type, (model := fresh()).modules()))
    run = runs.LightningRun(model, tmp_path, 4, recipe="dense", fp8="all").fit()
    assert [it.dense_fp8 for it in run.callback.report() if it.experts] == [True, True]
    assert list(map(type, model.modules())) == classes


@layouts
@pytest.mark.parametrize(
    "options",
    [{"schedule": SCHEDULE, "weight_grad": "mvue"}, CALIBRATED, {"recipe": "speedup"}],
    ids=["schedule", "prune", "speedup"],
)
def test_a_run_resumes_exactly(make_run, family, options, tmp_path):
    whole = make_run(fresh(family), tmp_path / "whole", STEPS, **options).fit()
    assert are_24(whole.model) == [options.get("recipe") != "speedup"] * 2
    assert {it.calls > 0 for it in whole.callback.report() if it.experts} == {True}
    again = make_run(fresh(family), tmp_path / "again", STEPS, **options)
    again.fit(whole.checkpoint(3 if make_run is runs.LightningRun else 6))
    oracle.assert_same(weights(again.model), weights(whole.model))
    assert_same_state(*(make_run.state(it.checkpoint(STEPS)) for it in (again, whole)))


@families
def test_a_checkpoint_loads_plainly_as_the_model_that_ran(family, tmp_path):
    model, seen = fresh(family), {}

    def look(step):
        seen[step] = logits(model)

    run = runs.HuggingFaceRun(model, tmp_path, 3, after_step=look, schedule=[Phase(0)]).fit()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run.checkpoint(2))
    assert are_24(loaded) == [True, True]
    torch.testing.assert_close(logits(loaded), seen[2])


@layouts
def test_reading_and_copying_show_the_masked_model_and_change_no_run(make_run, family, tmp_path):
    model = fresh(family)

    def look(_):
        assert are_24(model) == [True, True]
        other = copy.deepcopy(model.model.layers[0].mlp)
        assert restore(other, masked=False) == 2
        assert (other.experts.down_proj == 0).float().mean() == 0.5

    options = {"schedule": [Phase(0, mask_interval=2)], "save_every": 9}
    make_run(model, tmp_path / "read", 5, after_step=look, **options).fit()
    unread = make_run(fresh(family), tmp_path / "unread", 5, **options).fit()
    oracle.assert_same(weights(model), weights(unread.model))


@layouts
def test_weights_that_are_written_or_loaded_in_a_run_are_the_model(family):
    model, other = fresh(family), mixture(family, vocab_size=models.VOCABULARY)
    optimizer = models.standing_still(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(0, mask_interval=None)]):
        for step in range(3):
            model(**probe()).loss.backward()
            optimizer.step()
            if step == 0:
                model.load_state_dict(other.state_dict())
                oracle.assert_same(model.state_dict(), masked_copy(other).state_dict())
            torch.testing.assert_close(logits(model), logits(masked_copy(other)))
    oracle.assert_same(weights(model), weights(masked_copy(other)))


@layouts
@pytest.mark.parametrize("recipe", [None, "keep"])
def test_experts_that_are_24_keep_their_zeros(make_run, family, recipe, tmp_path):
    start = copy.deepcopy(model := pruned_by_magnitude(fresh(family)))
    make_run(model, tmp_path, 3, recipe=recipe).fit()
    for after, before in zip(stacks(model).values(), stacks(start).values(), strict=True):
        assert (after != 0).equal(before != 0)
        assert not after.equal(before)


def test_keep_takes_24_attention_beside_dense_experts(make_run, tmp_path):
    def model():
        for layer in (it := fresh()).model.layers[0].self_attn.children():
            layer.weight.data *= oracle.rowwise_mask(layer.weight)
        return it

    with pytest.warns(Sparse24Warning, match=r"stay dense \(they are not 2:4\)"):
        whole = make_run(model(), tmp_path / "whole", 3, recipe="keep").fit()
    again = make_run(model(), tmp_path / "again", 3, recipe="keep").fit(whole.checkpoint(1))
    assert oracle.rows_are_24(whole.model.model.layers[0].self_attn.q_proj.weight)
    oracle.assert_same(weights(again.model), weights(whole.model))


def test_an_older_checkpoint_goes_on_with_the_attention_that_auto_took(make_run, tmp_path):
    options = {"schedule": [Phase(0)]}
    whole = make_run(fresh(), tmp_path / "whole", 4, layers="*.self_attn", **options).fit()
    convert(model := fresh())  # which then took the attention too
    with pytest.warns(Sparse24Warning, match="the checkpoint's run left them dense"):
        again = make_run(model, tmp_path / "again", 4, **options).fit(whole.checkpoint(2))
    oracle.assert_same(weights(again.model), weights(whole.model))


def test_speedup_on_a_gpu_leaves_experts_that_could_only_cost(device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(stack_rules, "_why_no_gain", lambda *_: "no kernel")
    with pytest.warns(Sparse24Warning, match="'speedup' would gain nothing"):
        run = runs.HuggingFaceRun(fresh(), tmp_path, 4, device, recipe="speedup").fit()
    assert {it.name.split(".")[3] for it in run.callback.report().converted} == {"self_attn"}


@layouts
@pytest.mark.parametrize("recipe", ["sparse", "prune"])
def test_an_expert_with_no_token_ends_24(make_run, family, recipe, device, tmp_path):
    model = fresh(family)
    model.model.layers[0].mlp.experts.register_forward_pre_hook(
        lambda _, args: (args[0], args[1].clamp(max=2), args[2])
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        make_run(model, tmp_path, 4, device, recipe=recipe).fit()
    assert are_24(model) == [True, True]
    assert all(it[3].any() for it in stacks(model).values())
    assert any("experts.3 (0 tokens)" in str(it.message) for it in caught) == (recipe == "prune")


def calibrating(model, batches, **options):
    optimizer = models.standing_still(model.parameters())
    schedule = [Phase(len(batches) - 1, "dense", mask_interval=None)]
    session = Sparse24Session(model, optimizer, recipe="prune", schedule=schedule, **options)
    with session:
        for batch in batches:
            state = session.state_dict()
            model(**batch).loss.backward()
            optimizer.step()
    return state["calibration"]


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *itertools.product(["mixtral", "gpt_oss"], ["plain", "checkpointed"]),
        ("mixtral", "compiled"),
    ],
)
def test_each_expert_is_calibrated_on_its_own_tokens_without_padding(family, variant):
    model, calls = fresh(family).train(), []
    real = torch.arange(16) < torch.randint(8, 16, (4, 1))
    batch = probe() | {"attention_mask": real}
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: calls.append(x)):
        model(**batch)
    if variant == "checkpointed":
        model.gradient_checkpointing_enable()
    elif variant == "compiled":
        torch.compiler.reset()
        model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    saved, name = calibrating(model, [batch] * 9), "model.layers.0.mlp.experts.gate_up_proj"
    ((rows, routing, _),) = calls
    for expert in range(4):
        own = rows[(routing == expert).any(1) & real.flatten()]
        assert saved["stack_tokens"][name][expert] == 8 * len(own)
        gram = saved["stack_grams"][name][expert, 0]
        torch.testing.assert_close(gram, 8 * own.T @ own, rtol=1e-4, atol=1e-2)
    assert are_24(model) == [True, True]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("has_memory", [True, False])
def test_calibration_keeps_the_outputs_better_than_magnitude(family, has_memory, monkeypatch):
    if not has_memory:
        monkeypatch.setattr(calibration, "_BYTES_ON_CPU", 2000)
    dense = fresh(family)
    dense.model.layers[0].post_attention_layernorm.weight.data *= torch.randn(16).exp()
    with warnings.catch_warnings(record=True, action="always") as caught:
        calibrating(ours := copy.deepcopy(dense), list(models.loader())[:9], layers="*.experts")
    assert any("Wanda's score" in str(it.message) for it in caught) != has_memory
    by_magnitude = pruned_by_magnitude(copy.deepcopy(dense))
    errors = [(logits(it) - logits(dense)).norm() for it in (ours, by_magnitude)]
    assert errors[0] < (0.7 if has_memory else 0.9) * errors[1]


@layouts
def test_trained_experts_stay_dense_by_default(family, tmp_path):
    for is_trained in (False, True):
        model = fresh(family, hidden_size=64, intermediate_size=64)
        for matrix in sparse_matrices(model) if is_trained else ():
            matrix += 0.1 * torch.randn(len(matrix), 1) * torch.randn(matrix.shape[1])
        run = runs.LightningRun(model, tmp_path / str(is_trained), 4).fit()
        assert run.state(run.checkpoint(4))["recipe"]["name"] == (
            "speedup" if is_trained else "sparse"
        )


def test_frozen_experts_under_adapters_are_pruned_and_resume(tmp_path):
    def run(folder):
        adapted = peft.get_peft_model(fresh(), peft.LoraConfig(target_modules=["q_proj"]))
        return runs.HuggingFaceRun(adapted, tmp_path / folder, 6, recipe="prune")

    whole = run("whole").fit()
    assert are_24(whole.model) == [True, True]
    oracle.assert_same(weights(run("again").fit(whole.checkpoint(4)).model), weights(whole.model))


def test_a_teachers_experts_are_not_pruned_by_mistake(tmp_path):
    model = fresh()
    model.teacher = fresh()
    run = runs.LightningRun(model, tmp_path, 2, layers="*.experts", distill=model.teacher)
    with pytest.raises(ValueError, match="layers of the teacher are selected"):
        run.fit()


def test_the_teacher_keeps_dense_experts(tmp_path):
    options = {"optimizer": models.standing_still, "schedule": [Phase(0)], "log_every_n_steps": 1}
    found = [
        runs.LightningRun(fresh(), tmp_path / str(i), 2, distill=it, **options).fit().callback.stats
        for i, it in enumerate((True, fresh()))
    ]
    assert found[0]["sp24/divergence"] > 1e-3
    assert found[0] == pytest.approx(found[1], rel=0.02)


@layouts
def test_an_average_of_the_weights_is_saved_and_ends_24(family, tmp_path):
    callbacks = [Sparse24Callback(schedule=[Phase(0)]), WeightAveraging(avg_fn=get_ema_avg_fn(0.5))]
    trainer, model = models.lightning_trainer(callbacks), fresh(family).train()
    trainer.fit(models.LanguageModule(model), models.loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = models.LanguageModule.load_from_checkpoint(tmp_path / "last.ckpt", model=fresh(family))
    assert are_24(model) == are_24(loaded.model) == [True, True]
