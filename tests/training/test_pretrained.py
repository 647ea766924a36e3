"""Telling trained weights from an initialisation, and the recipe that follows."""

import copy
import functools
import itertools
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.training.pretrained import are_trained
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import WeightStore
from tests import mixtures, models, oracle
from tests.callbacks import runs
from tests.distributed import loop
from tests.training.test_loop import train_llama

fresh_llama = functools.partial(runs.small_llama, hidden_size=128, intermediate_size=256)

DAMAGE = "These weights may be trained"
INITIALISERS = [
    functools.partial(nn.init.kaiming_uniform_, a=5**0.5),  # nn.Linear's
    functools.partial(nn.init.normal_, std=0.003),
    functools.partial(nn.init.trunc_normal_, std=0.02),
    functools.partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    nn.init.xavier_uniform_,
    nn.init.xavier_normal_,
    nn.init.kaiming_uniform_,
    nn.init.kaiming_normal_,
    nn.init.orthogonal_,
    nn.init.eye_,
    nn.init.zeros_,
    nn.init.ones_,
]
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
ENCODER["num_attention_heads"] = 2
FRESH = {
    "mlp": models.mlp,
    "llama": models.llama,
    "gpt2": models.gpt2,
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**ENCODER, vocab_size=64)),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**ENCODER)),
    "mixtral": mixtures.mixture,
    "copied blocks": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2
    ),
}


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


def stores_of(model):
    layers = (layer for _, layer in named_layers(model))
    return [WeightStore(layer) for layer in layers if isinstance(layer, nn.Linear | Conv1D | Stack)]


def look_trained(*matrices):
    layers = nn.ModuleList(nn.Linear(*matrix.shape[::-1]) for matrix in matrices)
    for layer, matrix in zip(layers, matrices, strict=True):
        layer.weight.data = matrix.detach()
    return are_trained(stores_of(layers))


def drawn(*shape):
    return 0.02 * torch.randn(shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("initialise", INITIALISERS)
def test_no_initialisation_looks_trained(initialise, dtype):
    torch.manual_seed(0)
    shapes = [*(4 * torch.randint(6, 25, (8, 2))).tolist(), (600, 300)]
    assert not look_trained(*(initialise(torch.empty(shape)).to(dtype) for shape in shapes))


def test_the_accidents_of_torchs_generators_are_no_training():
    torch.manual_seed(0)
    (with_outlier := drawn(256, 128))[3, 5] = -2
    assert not look_trained(with_outlier, torch.empty(256, 128).bfloat16().normal_(std=0.02))


@pytest.mark.parametrize("build", FRESH.values(), ids=FRESH)
def test_no_fresh_model_looks_trained(build):
    torch.manual_seed(0)
    model = build()
    assert not are_trained(stores_of(model), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_trained_weights_look_so_until_they_are_pruned(trained, dtype):
    for weight in models.mlp_weights(trained.to(dtype)).values():
        with torch.autocast("cpu", torch.float16):
            assert look_trained(weight)
        assert not look_trained(weight * oracle.rowwise_mask(weight))


@pytest.mark.parametrize(
    ("optimizer_class", "width", "steps"),
    [(torch.optim.Muon, 16, 30), (torch.optim.AdamW, 16, 2), (torch.optim.AdamW, 4, 30)],
)
def test_a_small_model_looks_trained_after_a_few_steps(optimizer_class, width, steps):
    torch.manual_seed(0)
    model, x = models.mlp(width, 4 * width), torch.randn(64, width)
    optimizer = optimizer_class([model[0].weight, model[2].weight], 2e-3)
    for _ in range(steps):
        (model(x) - x.roll(1, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert are_trained(stores_of(model))


def test_a_spectrum_too_flat_for_chance_is_trained():
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(weight := drawn(128, 256), full_matrices=False)
    flatter = left * values**0.8 @ right
    assert look_trained(flatter * weight.norm() / flatter.norm())


def test_one_gentle_step_shows_in_the_norms():
    torch.manual_seed(0)
    model = models.llama()
    train_llama(model, torch.optim.AdamW(model.parameters(), 1e-6), 1)
    assert are_trained(stores_of(model), model)
    model.requires_grad_(False)  # as a teacher's norms are
    assert not are_trained(stores_of(models.llama()), model)


def test_a_grown_model_is_trained(trained):
    torch.manual_seed(0)
    old = trained.model.layers[0].mlp.up_proj.weight.detach()
    assert look_trained(*drawn(20, 32, 32), old, *drawn(20, 32, 32))
    (widened := drawn(1024, 512))[:256, :128] = old * 0.02 / old.std()
    assert look_trained(widened)
    assert look_trained(drawn(128, 128).repeat(2, 1))
    assert look_trained(torch.cat([drawn(128, 128), 0.7 * drawn(128, 128)]))


def test_an_upcycled_mixture_is_trained():
    torch.manual_seed(0)
    experts = (model := mixtures.mixture()).model.layers[-1].mlp.experts
    experts.down_proj.data = 0.8 * experts.down_proj[0] + 0.6 * experts.down_proj.roll(1, 1)
    assert are_trained(stores_of(model))


@pytest.mark.parametrize("make_run", runs.RUNS.values())
@pytest.mark.parametrize("recipe", ["speedup", "sparse"])
def test_the_weights_choose_the_recipe_and_a_checkpoint_keeps_it(
    make_run, recipe, trained, tmp_path, capsys
):
    start, fresh = (trained, fresh_llama())[:: 1 if recipe == "speedup" else -1]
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
    assert "The recipe is 'speedup'" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["under adapters", "in no optimizer"])
def test_new_weights_that_are_not_being_trained_are_not_cut(how, capsys):
    model = fresh_llama()
    if how == "under adapters":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    trained = [it for name, it in model.named_parameters() if "lora" in name or "norm" in name]
    with Sparse24Session(model, optimizer := models.adamw(trained), total_steps=2) as session:
        train_llama(model, optimizer, 2)
    assert "The recipe is 'speedup'" in capsys.readouterr().out
    assert all(it.all() for name, it in model.named_parameters() if "lora" not in name)
    assert how != "under adapters" or session.stats["sp24/sparse_flops"] > 0.2


def test_a_backbone_that_is_unfrozen_later_is_not_cut(trained):
    def start(state=None):
        session = Sparse24Session(pair, optimizer, total_steps=4)
        if state:
            session.load_state_dict(state)
        return session

    def take_step():
        sum(model(**runs.probe()).loss for model in pair).backward()
        optimizer.step()

    pair = nn.ModuleList([trained.requires_grad_(False), fresh_llama()])
    optimizer = models.adamw(pair.parameters())
    with start() as session:
        take_step()
        trained.requires_grad_(True)
        take_step()
        state = session.state_dict()
    with start(state):
        take_step()
    assert runs.is_24(pair[1])
    assert all(weight.all() for weight in models.mlp_weights(trained).values())


def test_a_head_shows_training_that_bf16_and_muon_hide():
    model = fresh_llama().bfloat16()
    optimizer = torch.optim.AdamW(model.lm_head.parameters(), 1e-3)  # and nothing else moves
    for batch in itertools.islice(itertools.cycle(models.loader()), 60):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with Sparse24Session(model, models.adamw(model.parameters()), total_steps=2) as session:
        assert session.state_dict()["recipe"]["name"] == "speedup"


def test_a_named_pattern_stays(trained):
    session, optimizer = session_for(trained, recipe="prune", pattern="transposable")
    with session:
        train_llama(trained, optimizer, 12)
    assert runs.is_24(trained)
    assert all(it["input_norms"] is not None for it in session.state_dict()["layers"].values())


@pytest.mark.parametrize(("frozen", "recipe"), [("teacher", "sparse"), ("student", "speedup")])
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
    assert "dense weights with 2:4 gradients and activations to the end" in printed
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
