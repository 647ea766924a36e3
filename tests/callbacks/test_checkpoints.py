"""Saving, loading and resuming, in both trainers."""

import copy
import gc
import pickle
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from lightning_sp24 import (
    Phase,
    Sparse24Warning,
    restore,
)
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import (
    SCHEDULE,
    STEPS,
    HuggingFaceRun,
    LightningRun,
    is_24,
    logits,
    small_llama,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unbroken(make_run, device, tmp_path_factory):
    model, seen = small_llama(), {}
    run = make_run(
        model,
        tmp_path_factory.mktemp("unbroken"),
        STEPS,
        device,
        lambda step: seen.update({step: logits(model)}),
        schedule=SCHEDULE,
    )
    run.logits = seen
    return run.fit()


def fail_at(step, error):
    def after_step(done):
        if done == step:
            raise error

    return after_step


@pytest.mark.parametrize(("step", "sparse"), [(1, False), (3, True), (6, True), (8, False)])
def test_a_plain_load_gives_the_model_that_was_evaluated(unbroken, device, step, sparse):
    loaded = unbroken.load_plainly(unbroken.checkpoint(step))
    assert is_24(loaded) == sparse
    tolerance = 0 if device == "cpu" else 0.02  # the HuggingFace Trainer builds autocast in
    torch.testing.assert_close(logits(loaded), unbroken.logits[step], rtol=0, atol=tolerance)


@pytest.mark.parametrize("step", range(1, STEPS))
def test_resuming_from_any_step_is_exact(make_run, unbroken, device, step, tmp_path):
    model = small_llama()
    torch.manual_seed(123)  # the run's seed has to come from the checkpoint
    resumed = make_run(model, tmp_path, STEPS, device, schedule=SCHEDULE)
    resumed.fit(unbroken.checkpoint(step))
    oracle.assert_same(runs.weights(model), runs.weights(unbroken.model))
    for later in range(step + 1, STEPS + 1):
        runs.assert_same_state(*(run.state(run.checkpoint(later)) for run in (resumed, unbroken)))
    assert resumed.callback.stats == unbroken.callback.stats


def test_bf16_weights_resume_exactly(make_run, tmp_path):
    whole = make_run(small_llama().bfloat16(), tmp_path, STEPS, schedule=SCHEDULE).fit()
    resumed = make_run(small_llama().bfloat16(), tmp_path / "resumed", STEPS, schedule=SCHEDULE)
    oracle.assert_same(
        resumed.fit(whole.checkpoint(3)).model.state_dict(), whole.model.state_dict()
    )


def test_saving_does_not_change_the_run(make_run, tmp_path):
    saving = make_run(small_llama(), tmp_path, STEPS, schedule=SCHEDULE).fit()
    quiet = make_run(small_llama(), tmp_path / "quiet", STEPS, schedule=SCHEDULE)
    if make_run is LightningRun:
        quiet.trainer.callbacks.remove(quiet.trainer.checkpoint_callback)
    else:
        quiet.trainer.args.save_strategy = "no"
    quiet.fit()
    assert not quiet.checkpoint(STEPS).exists()
    oracle.assert_same(quiet.model.state_dict(), saving.model.state_dict())


def test_the_stored_values_are_the_master_weights(make_run, tmp_path):
    model, live = small_llama(), {}
    weight = model.model.layers[0].mlp.up_proj.weight
    run = make_run(
        model, tmp_path, 2, "cpu", lambda step: live.update({step: runs.unmasked(weight)})
    )
    state = run.fit().state(run.checkpoint(2))
    (entry,) = (it for name, it in state["layers"].items() if name.endswith("up_proj"))
    kept = oracle.optimal_mask(live[1])
    bits = (entry["mask"].unsqueeze(-1).int() >> torch.arange(16)) & 1
    assert torch.equal(oracle.untile(bits.bool(), kept.shape), kept)
    assert torch.equal(entry["pruned"], live[2][~kept])
    keys = "format seed step phase starts recipe layers calibration teacher sparse_operands"
    assert " ".join(state) == f"{keys} bystanders steps_taken begins_unheard checksum"
    assert " ".join(entry) == (
        "target out_features in_features transposable enabled used fixed trained mask "
        "previous_mask pruned pruned_average input_norms kept"
    )
    assert (state["format"], state["step"], state["seed"]) == (8, 1, torch.initial_seed())


KILLED = """
import os, pathlib, signal, sys
from tests.callbacks import runs

def die(step):
    if step == 4:
        os.kill(os.getpid(), signal.SIGKILL)

folder = pathlib.Path(sys.argv[1])
for name, make_run in runs.RUNS.items():
    if os.fork() == 0:
        make_run(runs.small_llama(), folder / name, 9, "cpu", die, schedule=runs.SCHEDULE).fit()
        os._exit(0)
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
WITHOUT_THE_PACKAGE = """
import sys
sys.modules["lightning_sp24"] = None
import torch, transformers
folder = sys.argv[1]
model = transformers.LlamaForCausalLM.from_pretrained(f"{folder}/huggingface/checkpoint-3")
ids = torch.load(f"{folder}/ids.pt")
outputs = {"huggingface": model(ids).logits}
checkpoint = torch.load(f"{folder}/lightning/step=3.ckpt", weights_only=True)
torch.nn.ModuleDict({"model": model}).load_state_dict(checkpoint["state_dict"], strict=True)
torch.save(outputs | {"lightning": model(ids).logits}, f"{folder}/outputs.pt")
"""


def test_a_killed_run_resumes_exactly_and_loads_without_the_package(tmp_path):
    def python(script):
        command = [sys.executable, "-c", script, str(tmp_path)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert python(KILLED).count(f"status {-signal.SIGKILL}") == 2
    torch.save(runs.probe()["input_ids"], tmp_path / "ids.pt")
    python(WITHOUT_THE_PACKAGE)
    for name, make_run in runs.RUNS.items():
        model, seen = small_llama(), []
        record = lambda step, model=model, seen=seen: seen.append(logits(model))  # noqa: E731
        make_run(model, tmp_path / "whole", STEPS, "cpu", record, schedule=SCHEDULE).fit()
        oracle.assert_same(torch.load(tmp_path / "outputs.pt")[name], seen[2])

        resumed = make_run(small_llama(), tmp_path / name, STEPS, schedule=SCHEDULE)
        assert not resumed.checkpoint(4).exists()
        resumed.fit(resumed.checkpoint(3))
        oracle.assert_same(resumed.model.state_dict(), model.state_dict())


def test_a_dense_run_resumes_with_the_callback_added(make_run, tmp_path):
    dense = make_run(small_llama(), tmp_path / "dense", 2, dense=True).fit()
    resumed = make_run(small_llama(), tmp_path / "resumed", 4, recipe="sparse")
    resumed.fit(dense.checkpoint(2))
    whole = make_run(small_llama(), tmp_path / "whole", 4, schedule=[Phase(2)]).fit()
    oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert is_24(resumed.load_plainly(resumed.checkpoint(4)))


def test_a_sparse_run_resumes_without_the_callback_and_leaves_no_stale_state(make_run, tmp_path):
    sparse = make_run(small_llama(), tmp_path, 4).fit()
    dense = make_run(small_llama(), tmp_path / "dense", 3, dense=True).fit(sparse.checkpoint(2))
    assert not is_24(dense.model)
    masks = {name: oracle.optimal_mask(w) for name, w in models.mlp_weights(dense.model).items()}
    again = make_run(small_llama(), tmp_path / "again", 4, recipe="sparse")
    again.fit(dense.checkpoint(3))
    for name, weight in models.mlp_weights(again.model).items():
        assert torch.equal(weight != 0, masks[name])


def test_resuming_with_another_length_moves_the_shares_and_says_so(make_run, tmp_path):
    schedule = [Phase(0), Phase(0.5, gemms="wgrad")]
    short = make_run(small_llama(), tmp_path, 5, schedule=schedule).fit()
    longer = make_run(small_llama(), tmp_path / "longer", 10, schedule=schedule)
    with pytest.warns(Sparse24Warning, match=r"steps \[0, 2\].*\[0, 5\]"):
        longer.fit(short.checkpoint(2))
    assert {layer.calls for layer in longer.callback.report().converted} == {8}


def first_layer(state):
    return next(iter(state["layers"].values()))


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda state: state.update(format=9), {}, "format 9.*Upgrade"),
        (lambda state: state.update(format=7), {}, "does not match its checksum"),
        (lambda state: state["recipe"].update(sparse_from=0.5), {}, "does not match its checksum"),
        (lambda state: first_layer(state)["pruned"][0].neg_(), {}, "does not match its checksum"),
        (lambda state: state.pop("format"), {}, "damaged: it has no format"),
        (lambda state: state.update(seed="7"), {}, "damaged: it has no valid 'seed'"),
        (lambda state: state.update(starts=[]), {}, "damaged: it has no valid 'starts'"),
        (lambda state: first_layer(state).pop("mask"), {}, "gate_proj has no valid 'mask'"),
        (lambda state: first_layer(state)["mask"].fill_(-1), {}, "mask that is not 2:4"),
        (lambda state: first_layer(state).update(mask=torch.ones(3)), {}, "mask of shape"),
        (lambda state: first_layer(state).update(pruned=torch.ones(3)), {}, "has 3 .* for 1280"),
        (len, {"exclude": "*.up_proj"}, r"other layers.*up_proj \(saved: 32 -> 80.*now: dense"),
        (len, {"pattern": "rowwise"}, "other layers.*now: 32 -> 80, rowwise"),
    ],
)
def test_unusable_state_is_refused_and_nothing_is_overwritten(
    make_run, unbroken, edit, options, message, tmp_path
):
    run = make_run(small_llama(), tmp_path, STEPS, schedule=SCHEDULE, **options)
    source, path = unbroken.checkpoint(3), run.checkpoint(3)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, path)
    run.edit_state(path, edit)

    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    before = files()
    with pytest.raises(ValueError, match=message):
        run.fit(path)
    assert files() == before
    assert list(map(type, run.model.modules())) == list(map(type, small_llama().modules()))
    oracle.assert_same(run.model.state_dict(), run.load_plainly(source).state_dict())


def test_a_lost_cut_or_misplaced_state_file_is_refused(tmp_path):
    run = HuggingFaceRun(small_llama(), tmp_path, 4).fit()
    files = {step: run.checkpoint(step) / "lightning_sp24.pt" for step in range(1, 5)}
    files[1].unlink()
    files[2].write_bytes(files[2].read_bytes()[:1000])
    shutil.copy(files[4], files[3])
    for step, message in {1: "cannot be read", 2: "cannot be read", 3: "at another step"}.items():
        with pytest.raises(ValueError, match=f"damaged.*lightning_sp24.pt.* {message}"):
            HuggingFaceRun(small_llama(), tmp_path, 6).fit(run.checkpoint(step))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failure_leaves_the_model_that_was_being_trained(make_run, error, tmp_path):
    whole = make_run(small_llama(), tmp_path / "whole", STEPS, schedule=SCHEDULE).fit()
    run = make_run(small_llama(), tmp_path, STEPS, "cpu", fail_at(3, error), schedule=SCHEDULE)
    with pytest.raises((error, SystemExit)):
        run.fit()
    expected = whole.load_plainly(whole.checkpoint(3))
    oracle.assert_same(logits(run.model), logits(expected))
    oracle.assert_same(run.model.state_dict(), expected.state_dict())
    oracle.assert_same(logits(pickle.loads(pickle.dumps(run.model))), logits(expected))
    assert pickle.loads(pickle.dumps(run.callback)).stats == run.callback.stats

    # The same model, under a new callback, while the old one is still alive.
    make_run(run.model, tmp_path, STEPS, schedule=SCHEDULE).fit(run.checkpoint(2))
    oracle.assert_same(run.model.state_dict(), whole.model.state_dict())
    assert list(map(type, run.model.modules())) == list(map(type, expected.modules()))


def test_one_collection_frees_a_finished_run(tmp_path):
    run = LightningRun(small_llama(), tmp_path, 3).fit()
    layer = weakref.ref(run.model.model.layers[0].mlp.up_proj)
    gc.collect()
    del run
    gc.collect()
    assert layer() is None


def test_an_abandoned_model_never_uses_a_stale_weight(tmp_path):
    model = small_llama()
    with pytest.raises(OSError, match="full"):
        HuggingFaceRun(model, tmp_path, 4, "cpu", fail_at(2, OSError("full"))).fit()
    logits(model)
    models.hf_trainer(small_llama(), [], tmp_path).train()  # accelerate lets go of the old run
    gc.collect()
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    oracle.assert_same(logits(model), logits(copy.deepcopy(model)))


def test_an_abandoned_model_can_be_restored_and_trained_again(tmp_path):
    run = HuggingFaceRun(small_llama(), tmp_path, 4, "cpu", fail_at(2, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run.fit()
    assert restore(run.model) == 3
    zeros = run.model.model.layers[0].mlp.up_proj.weight == 0
    HuggingFaceRun(run.model, tmp_path / "again", 2).fit()
    assert is_24(run.model)
    assert torch.equal(run.model.model.layers[0].mlp.up_proj.weight == 0, zeros)
