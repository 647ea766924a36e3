"""Only training reaches the weights, and a session resumes exactly from anywhere in its loop."""

import contextlib
import copy
import warnings

import peft
import pytest
import torch
from torch import nn

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning
from tests import models, oracle
from tests.callbacks import runs
from tests.training.loops import by_hand, loss_of, network, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")

STEPS = 8
CALLS = {"the model": lambda model: model, "forward": lambda model: model.forward}
EVALUATIONS = {
    "generate": lambda model, ids: model.generate(input_ids=ids, max_new_tokens=2),
    "no_grad": torch.no_grad()(lambda model, ids: model(ids)),
    "forward under no_grad": torch.no_grad()(lambda model, ids: model.forward(ids)),
    "with gradients": lambda model, ids: model(ids, labels=ids),
}


def tokens(seed):
    return torch.randint(models.VOCABULARY, (4, 16), generator=torch.Generator().manual_seed(seed))


def with_lora():
    return peft.get_peft_model(runs.small_llama(), peft.LoraConfig(target_modules=["q_proj"]))


def trained(make, recipe, call, evaluate=None):
    torch.manual_seed(0)
    model = make()
    optimizer = models.adamw(model.parameters())
    with Sparse24Session(model, optimizer, total_steps=STEPS, recipe=recipe):
        for step in range(STEPS):
            if evaluate and step % 3 < 2:
                evaluate(model, tokens(100 + step))
            call(model)(ids := tokens(step), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("make", "recipe"),
    [(runs.small_llama, "sparse"), (runs.small_llama, "prune"), (with_lora, "prune")],
)
def test_no_evaluation_changes_the_weights(make, recipe, call):
    wanted = trained(make, recipe, call)
    assert any((weight == 0).float().mean() == 0.5 for weight in wanted.values())
    for evaluate in EVALUATIONS.values():
        oracle.assert_same(trained(make, recipe, call, evaluate), wanted)


@pytest.mark.parametrize("stop", [2, 4, 5], ids=["dense start", "sparse", "before a dense end"])
@pytest.mark.parametrize("call", [loss_of, lambda model, x: loss_of(model.forward, x)])
def test_an_early_stop_ends_under_the_masks_that_it_trained(stop, call):
    def run(steps, states=()):
        optimizer = sgd((model := network()).parameters())
        schedule = [Phase(2), Phase(5, enabled=False)]
        parts = model, optimizer, Sparse24Session(model, optimizer, schedule=schedule)
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        with parts[2] as session:
            train(model, [optimizer], range(session.step, steps), call=call)
            loss_of(model, torch.ones(2, 16))  # an evaluation, with gradients on
        return [part.state_dict() for part in parts]

    stopped, wanted = run(stop), network()
    if stop == 2:
        train(wanted, [sgd(wanted.parameters())], range(stop))
    torch.testing.assert_close(stopped[0], by_hand(stop, 2, 0) if stop > 2 else wanted.state_dict())
    oracle.assert_same(run(STEPS, stopped)[0], run(STEPS)[0])


@pytest.mark.parametrize("total_steps", [3, 5, 6])
def test_a_resumed_run_may_not_be_so_short_that_a_phase_has_passed(total_steps):
    optimizer = sgd((model := network()).parameters())
    options = {"schedule": [Phase(0.3), Phase(0.7, enabled=False)]}
    with Sparse24Session(model, optimizer, total_steps=100, **options) as first:
        train(model, [optimizer], range(5))
    second = Sparse24Session(model, optimizer, total_steps=total_steps, **options)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"has taken 5 steps.*whole run's length"):
        second.start()


def test_a_frozen_layer_that_no_gradient_reaches_is_calibrated(capsys):
    model = nn.Sequential(network().requires_grad_(False), nn.Linear(16, 16))
    optimizer = sgd(model[1].parameters())
    with Sparse24Session(model, optimizer, total_steps=STEPS, recipe="prune", layers="0.*"):
        train(model, [optimizer], range(STEPS))
    assert "pruned 2 layers by calibration" in capsys.readouterr().out


def test_a_model_may_overwrite_the_input_of_a_frozen_layer():
    def residual_in_place(model, x):
        x = model["first"](x)
        x += model["mlp"](x)
        return x.square().mean()

    model = nn.ModuleDict({"first": nn.Linear(16, 16), "mlp": network().requires_grad_(False)})
    optimizer = torch.optim.SGD(model["first"].parameters(), lr=0.01)
    with Sparse24Session(model, optimizer, total_steps=STEPS, recipe="prune", layers="mlp.*"):
        train(model, [optimizer], range(STEPS), call=residual_in_place)
    assert (model["mlp"][0].weight == 0).float().mean() == 0.5


def resumable(recipe, state=(), stop=None):
    """Two micro-batches a step. It stops at the point of that number: each forward and backward
    pass has one in its middle and one after it.
    """
    model, points = runs.small_llama(), iter(range(10**6))
    optimizer = models.adamw(model.parameters())
    parts = model, optimizer, Sparse24Session(model, optimizer, total_steps=STEPS, recipe=recipe)
    for part, saved in zip(parts, state, strict=False):
        part.load_state_dict(saved)

    def point(*_):
        if next(points) == stop:
            raise KeyboardInterrupt

    def inside(module, args, output):
        output.register_hook(point)
        point()

    before = [dict(vars(module)["_forward_pre_hooks"]) for module in model.modules()]
    model.model.layers[0].post_attention_layernorm.register_forward_hook(inside)
    with contextlib.suppress(KeyboardInterrupt), parts[2] as session:
        for step in range(session.step, STEPS):
            for ids in tokens(step).chunk(2):
                loss = model(ids, labels=ids).loss
                point()
                loss.backward()
                point()
            optimizer.step()
            optimizer.zero_grad()
    assert [module._forward_pre_hooks for module in model.modules()] == before
    return [part.state_dict() for part in parts]


@pytest.mark.parametrize("recipe", ["prune", "sparse"])
def test_ctrl_c_anywhere_in_a_step_resumes_exactly(recipe):
    wanted = resumable(recipe)[0]
    for stop in (*range(8), *range(9, 24, 4)):
        oracle.assert_same(resumable(recipe, resumable(recipe, stop=stop))[0], wanted)


@pytest.mark.parametrize("call", [loss_of, lambda model, x: loss_of(model.forward, x)])
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "session first"])
def test_a_running_session_and_its_model_load_in_either_order(order, call):
    def start():
        optimizer = sgd((model := network()).parameters())
        return model, optimizer, Sparse24Session(model, optimizer, schedule=[Phase(1)]).start()

    model, optimizer, session = parts = start()
    train(model, [optimizer], range(3), call=call)
    states = copy.deepcopy([part.state_dict() for part in parts])
    train(model, [optimizer], range(3, 6), call=call)
    session.finish()

    resumed, optimizer, session = parts = start()
    with warnings.catch_warnings(action="error", category=Sparse24Warning):
        warnings.filterwarnings("ignore", ".*no speed-up")
        for part, state in [*zip(parts, states, strict=True)][::order]:
            part.load_state_dict(state)
        train(resumed, [optimizer], range(3, 6), call=call)
        session.finish()
    oracle.assert_same(resumed.state_dict(), model.state_dict())


def test_a_trace_between_steps_changes_nothing():
    def final(traces):
        optimizer = sgd((model := network()).parameters())
        with Sparse24Session(model, optimizer, schedule=[Phase(0)]):
            for step in range(3):
                train(model, [optimizer], [step])
                if traces:
                    traced = torch.jit.trace(model, x := torch.ones(2, 16))
                    with torch.no_grad():
                        torch.testing.assert_close(traced(x), model(x))
        return model.state_dict()

    oracle.assert_same(final(traces=True), final(traces=False))


def test_a_schedule_free_optimizer_may_change_its_mode_and_be_saved_in_either():
    schedulefree = pytest.importorskip("schedulefree")

    def start(states=()):
        optimizer = schedulefree.AdamWScheduleFree((model := network()).parameters(), 1e-2)
        parts = model, optimizer, Sparse24Session(model, optimizer, schedule=[Phase(0)])
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        parts[2].start()
        return parts

    def go_on(parts, steps):
        parts[1].train()
        train(parts[0], [parts[1]], steps)
        return parts[0].state_dict()

    wanted = go_on(start(), range(12))
    go_on(parts := start(), range(6))
    parts[1].eval()
    assert (parts[0][0].weight == 0).float().mean() == 0.5
    resumed = start(copy.deepcopy([part.state_dict() for part in parts]))
    found = go_on(parts, range(6, 12))
    torch.testing.assert_close(found, wanted)
    oracle.assert_same(go_on(resumed, range(6, 12)), found)


@pytest.mark.parametrize("total_steps", [None, STEPS])
def test_24_weights_that_are_loaded_after_the_start_keep_their_zeros(total_steps):
    loaded = {name: torch.randn_like(value) / 4 for name, value in network().state_dict().items()}
    for name in ("0.weight", "2.weight"):
        loaded[name] *= oracle.rowwise_mask(loaded[name])
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.0)
    with Sparse24Session(model, optimizer, total_steps=total_steps):
        model.load_state_dict(loaded)
        train(model, [optimizer], range(STEPS))
    oracle.assert_same(model.state_dict(), loaded)


@pytest.mark.parametrize("mask_of", [oracle.rowwise_mask, oracle.optimal_mask])
def test_keep_lets_a_grown_layers_zeros_learn_and_a_removed_units_stay(mask_of):
    first, _, last = model = network()
    for layer in (first, last):
        layer.weight.data *= mask_of(layer.weight)
    first.weight.data[34:] = 0  # new units that their biases wake
    first.weight.data[:4], first.bias.data[:4], last.weight.data[:, :4] = 0, 0, 0
    last.weight.data[:, 8:12] = 0  # new inputs
    before, optimizer = copy.deepcopy(model), sgd(model.parameters())
    with Sparse24Session(model, optimizer, recipe="keep"):
        train(model, [optimizer], range(3))
    assert first.weight[34:].any(1).all()
    assert last.weight[:, 8:12].any(0).all()
    assert not first.weight[:4].any()
    assert not last.weight[:, :4].any()
    assert (first.weight[:34] != 0).equal(before[0].weight[:34] != 0)
    assert (last.weight[:, 12:] != 0).equal(before[2].weight[:, 12:] != 0)
    for weight in (first.weight, last.weight):
        assert weight.equal(weight * oracle.rowwise_mask(weight))
        assert mask_of is oracle.rowwise_mask or oracle.is_24_both_ways(weight)
