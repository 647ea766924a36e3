"""Telling trained weights from an initialisation, and the recipe that follows."""

import copy
import functools
import warnings

import peft
import pytest
import torch
from torch import nn

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning
from lightning_sp24.training.pretrained import is_trained_and_dense
from tests import models, oracle
from tests.callbacks import runs
from tests.distributed import loop
from tests.training.test_loop import train_llama

fresh_llama = functools.partial(runs.small_llama, hidden_size=128, intermediate_size=256)

DAMAGE = "These weights are trained"
INITIALISERS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.orthogonal_,
    nn.init.eye_,
    nn.init.zeros_,
    nn.init.ones_,
    nn.init.kaiming_uniform_,
    functools.partial(nn.init.trunc_normal_, std=1e-4),
    functools.partial(nn.init.sparse_, sparsity=0.3),
]


@pytest.fixture(autouse=True)
def _no_unexpected_damage():
    warnings.filterwarnings("error", DAMAGE)


@pytest.fixture(scope="module")
def trained_weights():
    model = fresh_llama()
    train_llama(model, models.adamw(model.parameters()), 20)
    return runs.weights(model)


@pytest.fixture
def trained(trained_weights):
    (model := fresh_llama()).load_state_dict(trained_weights)
    return model


def session_for(model, **options):
    optimizer = models.adamw(model.parameters())
    return Sparse24Session(model, optimizer, total_steps=12, **options), optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("initialise", INITIALISERS)
def test_no_initialisation_looks_trained(initialise, dtype):
    torch.manual_seed(0)
    for shape in [*torch.randint(1, 100, (60, 2)).tolist(), (512, 2048)]:
        assert not is_trained_and_dense(initialise(torch.empty(shape)).to(dtype)), shape


@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
def test_trained_weights_look_so_at_any_scale_until_they_are_pruned(trained, scale):
    for weight in models.mlp_weights(trained).values():
        weight = (weight.detach() * scale).half()
        with torch.autocast("cpu", torch.float16):
            assert is_trained_and_dense(weight)
        assert not is_trained_and_dense(weight * oracle.rowwise_mask(weight))


@pytest.mark.parametrize("make_run", runs.RUNS.values())
@pytest.mark.parametrize("recipe", ["prune", "sparse"])
def test_the_weights_choose_the_recipe_and_a_checkpoint_keeps_it(
    make_run, recipe, trained, tmp_path, capsys
):
    start, fresh = (trained, fresh_llama())[:: 1 if recipe == "prune" else -1]
    named = make_run(copy.deepcopy(start), tmp_path / "named", 14, recipe=recipe).fit()
    assert "The recipe is" not in capsys.readouterr().out
    whole = make_run(start, tmp_path / "whole", 14).fit()
    assert f"The recipe is {recipe!r}, because the weights" in capsys.readouterr().out
    oracle.assert_same(runs.weights(whole.model), runs.weights(named.model))
    for step in (2, 10):  # dense, and sparse
        resumed = make_run(copy.deepcopy(fresh), tmp_path / str(step), 14)
        resumed.fit(whole.checkpoint(step))
        assert f"The recipe is {recipe!r}, as in the checkpoint" in capsys.readouterr().out
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_an_initialisation_that_was_saved_and_loaded_is_still_one(tmp_path, capsys):
    fresh_llama().save_pretrained(tmp_path)
    session_for(runs.HuggingFaceRun.load_plainly(tmp_path))[0].start()
    assert "The recipe is 'sparse'" in capsys.readouterr().out


def test_the_distributed_case_is_one_of_trained_weights(capsys):
    loop.alone("trained")
    assert "The recipe is 'prune'" in capsys.readouterr().out


def test_a_named_pattern_stays(trained):
    session, optimizer = session_for(trained, pattern="transposable")
    with session:
        train_llama(trained, optimizer, 12)
    assert runs.is_24(trained)
    assert all(it["input_norms"] is not None for it in session.state_dict()["layers"].values())


@pytest.mark.parametrize(("frozen", "recipe"), [("teacher", "sparse"), ("student", "prune")])
def test_a_frozen_model_beside_the_trained_one_has_no_say(trained, frozen, recipe, capsys):
    pair = nn.ModuleDict({"teacher": trained, "student": fresh_llama()})
    pair[frozen].requires_grad_(False)
    session_for(pair)[0].start()
    assert f"The recipe is {recipe!r}" in capsys.readouterr().out


@pytest.mark.parametrize("make_run", runs.RUNS.values())
def test_speedup_leaves_trained_weights_whole_and_a_checkpoint_keeps_that(
    make_run, trained, tmp_path, capsys
):
    whole = make_run(trained, tmp_path / "whole", 4, recipe="speedup").fit()
    printed = capsys.readouterr().out
    assert "prunes nothing, because the weights look trained" in printed
    assert "dense forward with 2:4 backward to the end" in printed
    assert "2:4 weight" not in printed
    assert all(it.calls for it in whole.callback.report().converted)
    assert all(it["mask"] is None for it in whole.state(whole.checkpoint(1))["layers"].values())
    resumed = make_run(fresh_llama(), tmp_path / "resumed", 4, recipe="speedup")
    resumed.fit(whole.checkpoint(1))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_speedup_trains_adapters_of_any_length_on_a_base_that_it_leaves_alone(trained):
    warnings.simplefilter("error", Sparse24Warning)
    warnings.filterwarnings("ignore", ".*no speed-up")
    before = {name: it.clone() for name, it in models.mlp_weights(trained).items()}
    base = models.mlp_weights(trained)
    model = peft.get_peft_model(trained, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    optimizer = models.adamw([it for it in model.parameters() if it.requires_grad])
    with Sparse24Session(model, optimizer, recipe="speedup") as session:
        train_llama(model, optimizer, 2)
    assert {it.calls for it in session.report().converted} == {2}
    oracle.assert_same(base, before)
    model.merge_and_unload()


@pytest.mark.parametrize("options", [{"recipe": "sparse"}, {"schedule": [Phase(3)]}], ids=str)
def test_a_choice_that_cuts_trained_weights_warns_before_anything_changes(trained, options):
    with pytest.raises(Sparse24Warning, match=f"{DAMAGE}.* `?{next(iter(options))}.*'prune'"):
        session_for(trained, **options)[0].start()
    assert not any(hasattr(it, "sp24") for it in trained.modules())
    session_for(trained, **options | {"recipe": "prune"})[0].start()


@pytest.mark.parametrize("recipe", [None, "speedup"])
def test_weights_that_are_loaded_after_the_start_choose_the_recipe(trained_weights, recipe):
    def final(order):
        session, optimizer = session_for(model := fresh_llama(), recipe=recipe)
        for act in [session.start, lambda: model.load_state_dict(trained_weights)][::order]:
            act()
        train_llama(model, optimizer, 6)
        session.finish()
        return model.state_dict()

    torch.testing.assert_close(final(order=1), final(order=-1), rtol=0, atol=0)


def test_a_state_that_is_loaded_into_a_started_session_overrules_the_weights(trained):
    first, optimizer = session_for(model := fresh_llama())
    with first:
        train_llama(model, optimizer, 1)
        state = first.state_dict()
    second, optimizer = session_for(trained)
    with second:
        second.load_state_dict(state)
        train_llama(trained, optimizer, 11)
    assert runs.is_24(trained)
