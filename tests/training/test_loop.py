"""`Sparse24Session` in one process."""

import copy
import pickle

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.amp import GradScaler

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning
from tests import models, oracle
from tests.callbacks import runs
from tests.training.loops import by_hand, inputs, loss_of, network, sgd, train

pytestmark = pytest.mark.filterwarnings(
    "error::lightning_sp24.Sparse24Warning", "ignore:.*(but no speed-up|prunes activations)"
)

STEPS, START, DECAY = 6, 2, 0.1
MOVING = {"total_steps": STEPS, "schedule": [Phase(START, masked_decay=DECAY)]}
RECIPES = {
    "schedule": {"schedule": runs.SCHEDULE},
    "speedup": {"recipe": "speedup"},
    "prune": {"recipe": "prune"},
    "keep": {},
    "activations": {"layers": {"mlp": "weight", "*.down_proj": "activation"}},
}


def assert_as_by_hand(model, **options):
    torch.testing.assert_close(model.state_dict(), by_hand(STEPS, START, DECAY, **options))


def llama_for(recipe):
    model = runs.small_llama()
    for weight in models.mlp_weights(model).values() if recipe == "keep" else ():
        weight.data *= oracle.rowwise_mask(weight)
    return model


def train_llama(model, optimizer, steps, device="cpu"):
    batch = {name: it.to(device) for name, it in runs.probe().items()}
    for _ in range(steps):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_gives_what_the_callback_gives(recipe, device, tmp_path):
    options = RECIPES[recipe]
    run = runs.LightningRun(llama_for(recipe), tmp_path, 12, device, save_every=12, **options).fit()
    model = llama_for(recipe).to(device)
    optimizer = models.adamw(model.parameters())
    with Sparse24Session(model, optimizer, total_steps=12, **options) as session:
        for _ in range(12):
            runs.logits(model)  # evaluation changes nothing
            train_llama(model, optimizer, 1, device)
    if device == "cpu":
        oracle.assert_same(runs.weights(model), runs.weights(run.model))
    assert session.stats == pytest.approx(run.callback.stats, abs=0.02 * (device == "cuda"))
    assert session.summary().is_sparse == (recipe != "speedup")
    assert session.report().coverage == run.callback.report().coverage


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_accumulation_counts_once(micro_batches):
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, **MOVING) as session:
        train(model, [optimizer], range(STEPS), micro_batches)
    assert_as_by_hand(model)
    assert session.step == STEPS
    assert [type(it) for it in model] == [nn.Linear, nn.GELU, nn.Linear]


@pytest.mark.parametrize("order", [1, -1])
def test_several_optimizers_make_one_step(order):
    model = network()
    optimizers = [sgd(model[0].parameters()), sgd(model[2].parameters())]
    with Sparse24Session(model, optimizers, **MOVING):
        train(model, optimizers[::order], range(STEPS))
    assert_as_by_hand(model)


def test_an_optimizer_that_joins_late_holds_nothing_up():
    model = network()
    optimizers = [sgd(model[0].parameters()), sgd(model[2].parameters())]
    with Sparse24Session(model, optimizers, schedule=[Phase(0)]) as session:
        train(model, optimizers[:1], range(3))
        assert session.step == 3
        train(model, optimizers, range(3))
        assert session.step == 6


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_scaler_skips_counts_as_in_the_trainers(fused):
    model, scaler, scalers_own = network(), GradScaler("cpu", 1024.0), GradScaler.step
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, fused=fused)
    with Sparse24Session(model, optimizer, **MOVING) as session:
        for step in range(STEPS):
            loss = loss_of(model, inputs(step))
            scaler.scale(loss * torch.inf if step in (1, 3) else loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert session.step == STEPS
    assert_as_by_hand(model, skipped=(1, 3))
    assert GradScaler.step is scalers_own


def test_a_closure():
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, **MOVING):
        for step in range(STEPS):
            optimizer.step(lambda step=step: loss_of(model, inputs(step)).backward())
            optimizer.zero_grad()
    assert_as_by_hand(model)


@pytest.mark.parametrize("way", ["before", "in place", "after", "function", "forward", "parent"])
def test_however_the_model_is_called(way):
    torch._dynamo.reset()
    model = called = given = network()
    optimizer, call = sgd(model.parameters()), loss_of
    eagerly = {"backend": "eager", "fullgraph": True}
    if way == "before":
        called = given = torch.compile(model, **eagerly)
    elif way == "in place":
        model.compile(**eagerly)
    elif way == "parent":
        given = nn.ModuleDict({"student": model})
    with Sparse24Session(given, optimizer, **MOVING) as session:
        if way == "after":
            called = torch.compile(model, **eagerly)
        elif way == "function":
            call = torch.compile(loss_of, **eagerly)
        elif way == "forward":
            call = lambda model, x: loss_of(model.forward, x)  # noqa: E731
        train(called, [optimizer], range(STEPS), call=call)
    assert_as_by_hand(model)
    assert {it.calls for it in session.report()} == {STEPS - START}


def test_weights_that_are_loaded_before_the_first_step_get_their_own_masks():
    model, other = network(), models.mlp()
    optimizer = models.standing_still(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(0, mask_interval=None)]):
        model.load_state_dict(other.state_dict())
        train(model, [optimizer], range(2))
    oracle.assert_same(model[0].weight, other[0].weight * oracle.optimal_mask(other[0].weight))


@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.parametrize("recipe", ["schedule", "speedup", "prune", "keep"])
def test_resuming_is_exact(recipe, loads_first, tmp_path):
    def begin():
        model = llama_for(recipe)
        optimizer = models.adamw(model.parameters())
        return model, optimizer, Sparse24Session(model, optimizer, total_steps=9, **RECIPES[recipe])

    unbroken = model, optimizer, session = begin()
    with session:
        for step in range(9):
            torch.save([it.state_dict() for it in unbroken], tmp_path / str(step))
            train_llama(model, optimizer, 1)
    for step in range(loads_first, 9, 3):
        resumed = model, optimizer, session = begin()
        if not loads_first:
            session.start()
        for it, state in zip(resumed, torch.load(tmp_path / str(step)), strict=True):
            it.load_state_dict(state)
        if loads_first:
            session.start()
        train_llama(model, optimizer, 9 - session.step)
        session.finish()
        oracle.assert_same(model.state_dict(), unbroken[0].state_dict())
        runs.assert_same_state(session.state_dict(), unbroken[2].state_dict())


def test_a_running_session_rolls_back():
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, **MOVING) as session:
        train(model, [optimizer], range(3))
        saved = copy.deepcopy([it.state_dict() for it in (model, optimizer, session)])
        assert oracle.is_24_both_ways(saved[0]["0.weight"])
        train(model, [optimizer], [7, 8])
        for it, state in zip((model, optimizer, session), saved, strict=True):
            it.load_state_dict(state)
        train(model, [optimizer], range(session.step, STEPS))
    assert_as_by_hand(model)


def test_a_state_for_other_layers_leaves_the_run_as_it_is():
    other = network()
    optimizer = sgd(other.parameters())
    with Sparse24Session(other, optimizer, layers="0", schedule=[Phase(0)]) as first:
        train(other, [optimizer], range(1))
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, layers=["0", "2"], **MOVING) as session:
        with pytest.raises(ValueError, match="for other layers"):
            session.load_state_dict(first.state_dict())
        train(model, [optimizer], range(STEPS))
    assert_as_by_hand(model)


def test_a_copy_of_the_model_has_no_part_in_the_run():
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, **MOVING):
        for step in range(STEPS):
            train(model, [optimizer], [step])
            for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                torch.testing.assert_close(twin(inputs(0)), torch.no_grad()(model)(inputs(0)))
    assert_as_by_hand(model)


def test_fabric(tmp_path):
    def run(steps, resumes):
        fabric = lightning.Fabric(accelerator="cpu")
        plain = network()
        model, optimizer = fabric.setup(plain, sgd(plain.parameters()))
        with Sparse24Session(model, optimizer, **MOVING) as session:
            state = {"model": model, "optimizer": optimizer, "session": session}
            if resumes:
                fabric.load(tmp_path / "state", state)
            train(model, [optimizer], range(session.step, steps))
            fabric.save(tmp_path / "state", state)
        assert [it.name for it in session.report()] == ["0", "2"]
        return plain

    run(4, resumes=False)
    assert_as_by_hand(run(STEPS, resumes=True))


def test_accelerate(tmp_path):
    def run(steps, resumes):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(plain := network(), sgd(plain.parameters()))
        with Sparse24Session(model, optimizer, **MOVING) as session:
            accelerator.register_for_checkpointing(session)
            if resumes:
                accelerator.load_state(tmp_path)
            for step in range(session.step, steps):
                for x in inputs(step).chunk(2):
                    with accelerator.accumulate(model):
                        accelerator.backward(loss_of(model, x))
                        optimizer.step()
                        optimizer.zero_grad()
            accelerator.save_state(tmp_path)
        return plain

    run(4, resumes=False)
    assert_as_by_hand(run(STEPS, resumes=True))


def test_an_exception_leaves_a_24_model():
    model = network()
    optimizer = sgd(model.parameters())
    session = Sparse24Session(model, optimizer, **MOVING).start()
    train(model, [optimizer], range(4))
    with pytest.raises(RuntimeError, match="has started already"):
        session.start()
    assert not session.__exit__(OSError, None, None)
    torch.testing.assert_close(model.state_dict(), by_hand(4, START, DECAY))


def test_a_loop_that_outlasts_its_length_is_warned():
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, **MOVING):
        train(model, [optimizer], range(STEPS))
        with pytest.warns(Sparse24Warning, match="past total_steps=6"):
            train(model, [optimizer], range(1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": None}, TypeError, "must be an nn.Module"),
        ({"optimizer": []}, TypeError, "must be an optimizer"),
        ({"optimizer": sgd(network().parameters())}, ValueError, "none of the model's parameters"),
        ({"total_steps": 0}, ValueError, "positive int"),
        ({"total_steps": 2.5}, ValueError, "positive int"),
        ({"schedule": [Phase(0.5)]}, ValueError, "total_steps"),
        ({"recipe": "sparce"}, ValueError, "Did you mean 'sparse'"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = network()
    with pytest.raises(error, match=message):
        Sparse24Session(
            **{"model": model, "optimizer": sgd(model.parameters())} | arguments
        ).start()
    assert type(model[0]) is nn.Linear
