"""Other code that reads or writes the weights during a run."""

import copy
import io
import pickle

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_sp24 import (
    Phase,
    Sparse24Callback,
    Sparse24TrainerCallback,
    Sparse24Warning,
    convert,
    restore,
)
from tests import models, oracle
from tests.callbacks import regression
from tests.callbacks.regression import Regression
from tests.callbacks.runs import is_24, logits, small_llama, unmasked, weights
from tests.core.test_mlp import masked_copy

MOVING = {"schedule": [Phase(0, masked_decay=0.01)], "save_every": 100}


def through_torch_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "data": lambda it: it.data,
    "copy": lambda it: torch.empty(it.shape, device=it.device).copy_(it),
    "foreach": lambda it: torch._foreach_mul([it], 1.0)[0],
    "keyword": lambda it: F.linear(torch.eye(it.shape[1], device=it.device), weight=it).t(),
    "index": lambda it: it[:],
    "as_tensor": lambda it: torch.as_tensor(it, dtype=torch.float64).float(),
    "numpy": lambda it: torch.from_numpy(it.numpy(force=True)).to(it.device),
    "storage": lambda it: it.new_empty(0).set_(it.untyped_storage()).view(it.shape),
    "deepcopy": copy.deepcopy,
    "pickle": lambda it: pickle.loads(pickle.dumps(it)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("read", READS)
def test_every_kind_of_read_gives_the_masked_weight(in_a_run, device, read):
    model = models.mlp().to(device)
    expected = model[0].weight.detach() * oracle.optimal_mask(model[0].weight)
    session = in_a_run(model)
    model(torch.randn(8, 16, device=device)).sum().backward()
    models.standing_still(model.parameters()).step()
    session.end_batch(ends_step=True)
    assert READS[read](model[0].weight).equal(expected)


def test_a_synchronised_copy_is_the_model_and_changes_nothing(make_run, device, tmp_path):
    model, reference = small_llama(), small_llama().to(device)

    def synchronise(step):
        for target, source in zip(reference.parameters(), model.parameters(), strict=True):
            target.data.copy_(source.data)
        assert is_24(reference)
        tolerance = 1e-5 if device == "cpu" else 0.05
        torch.testing.assert_close(logits(reference), logits(model), rtol=0, atol=tolerance)

    make_run(model, tmp_path, 5, device, synchronise, **MOVING).fit()
    unread = make_run(small_llama(), tmp_path / "unread", 5, device, **MOVING).fit()
    oracle.assert_same(weights(model), weights(unread.model))


@pytest.mark.parametrize("hook", ["training_step", "on_after_backward", "on_before_optimizer_step"])
def test_a_read_inside_a_batch_is_masked_and_changes_nothing(device, hook):
    seen = []

    def read(self, *args):
        seen.append(self.net[0].weight.detach().cpu().clone())
        return getattr(Regression, hook)(self, *args[: 1 if hook != "on_after_backward" else 0])

    reading, plain = type("Reading", (Regression,), {hook: read})(), Regression()
    for module in (reading, plain):
        regression.fit(module, device=device, options={"schedule": [Phase(0)]})
    assert all(map(oracle.is_24_both_ways, seen))
    oracle.assert_same(reading.state_dict(), plain.state_dict())


def test_views_from_before_the_run_are_masked(make_run, tmp_path):
    model = small_llama()
    view = model.state_dict()["model.layers.0.mlp.up_proj.weight"]

    def check(step):
        assert oracle.is_24_both_ways(view)

    make_run(model, tmp_path, 9, "cpu", check, **MOVING).fit()
    unread = make_run(small_llama(), tmp_path / "unread", 9, **MOVING).fit()
    oracle.assert_same(weights(model), weights(unread.model))


def through_state_dict(model, values, folder):
    for key, entry in model.state_dict().items():
        entry.copy_(values[key])


def through_data(model, values, folder):
    for name, parameter in model.named_parameters():
        parameter.data = values[name].to(parameter.device, copy=True)


def through_dcp(model, values, folder):
    dcp.save(values, checkpoint_id=folder / "dcp")
    dcp.load(model.state_dict(), checkpoint_id=folder / "dcp")


WRITES = {
    "state_dict": through_state_dict,
    "data": through_data,
    "dcp": through_dcp,
    "load_state_dict": lambda model, values, _: model.load_state_dict(values),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mask_interval", [1, None])
def test_another_24_model_that_is_written_is_what_the_run_gives(
    make_run, device, write, mask_interval, tmp_path
):
    other = models.llama(num_hidden_layers=1)
    for weight in models.mlp_weights(other).values():
        weight.data *= oracle.optimal_mask(weight)
    model, wanted = small_llama(), weights(other)

    def overwrite(step):
        if step == 2:
            WRITES[write](model, wanted, tmp_path)
            torch.testing.assert_close(logits(model), logits(other), rtol=0, atol=0.02)

    schedule = [Phase(0, mask_interval=mask_interval)]
    run = make_run(model, tmp_path, 4, device, overwrite, models.standing_still, schedule=schedule)
    oracle.assert_same(weights(run.fit().model), wanted)
    oracle.assert_same(weights(run.load_plainly(run.checkpoint(2))), wanted)


@pytest.mark.parametrize("write", ["state_dict", "data", "load_state_dict"])
def test_swapping_weights_in_and_out_changes_nothing(make_run, device, write, tmp_path):
    model, average = small_llama(), weights(models.llama(num_hidden_layers=1))

    def evaluate_the_average(step):
        own = weights(model)
        WRITES[write](model, average, tmp_path)
        logits(model)
        WRITES[write](model, own, tmp_path)

    make_run(model, tmp_path, 5, device, evaluate_the_average, **MOVING).fit()
    unwritten = make_run(small_llama(), tmp_path / "unwritten", 5, device, **MOVING).fit()
    oracle.assert_same(weights(model), weights(unwritten.model))


def test_a_copy_made_during_the_run_takes_writes_through_its_state_dict():
    class Module(Regression):
        def on_train_end(self):
            self.copies = [copy.deepcopy(self.net)]

    regression.fit(module := Module())
    for entry in module.copies[0].state_dict().values():
        entry.zero_()
    assert not module.copies[0](torch.randn(4, 16)).any()


def test_a_compiled_layer_computes_with_what_is_written_and_is_not_compiled_again(in_a_run, device):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(8, 16, device=device)
    model, other = models.mlp().to(device), models.mlp().to(device)
    compiled, session = torch.compile(model, backend=counter, fullgraph=True), in_a_run(model)
    compiled(x).sum().backward()
    models.standing_still(model.parameters()).step()
    session.end_batch(ends_step=True)
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(compiled(x), masked_copy(other)(x))
    assert counter.frame_count == 2


def test_an_average_that_is_swapped_in_is_saved_as_it_computes_and_left_whole(make_run, tmp_path):
    model = small_llama()
    weight, average = model.model.layers[0].mlp.up_proj.weight, torch.randn(80, 32)

    def swap_in(step):
        weight.data = average.clone()

    run = make_run(model, tmp_path, 1, "cpu", swap_in, schedule=[Phase(0)])
    with pytest.warns(Sparse24Warning, match="cut them by magnitude: .*up_proj"):
        run.fit()
    saved = run.load_plainly(run.checkpoint(1)).model.layers[0].mlp.up_proj.weight
    assert saved.equal(average * oracle.optimal_mask(average))


@pytest.mark.parametrize("write", [lambda it: it.mul_(0.5), lambda it: it.data.clamp_(-0.2, 0.2)])
def test_decay_and_clipping_by_hand_leave_the_pruned_values(write):
    class Module(Regression):
        @torch.no_grad()
        def on_train_batch_start(self, *_):
            write(self.net[0].weight)

        def on_train_end(self):
            self.whole = unmasked(self.net[0].weight)

    module = Module(lr=0.0)
    before = module.net[0].weight.detach().clone()
    regression.fit(module, options={"schedule": [Phase(0, mask_interval=100)]})
    expected = before.clone()
    for _ in range(6):
        write(expected)
    assert module.whole.equal(expected.where(oracle.optimal_mask(before), before))


def test_a_perturbation_that_is_undone_from_a_backup_leaves_no_trace():
    class Sharp(Regression):
        def on_after_backward(self):
            weight = self.net[0].weight
            backup = weight.data.clone()
            weight.data.add_(0.01)
            self.net(torch.ones(4, 16))
            weight.data = backup

    perturbed, plain = Sharp(), Regression()
    for module in (perturbed, plain):
        regression.fit(module, options={"schedule": [Phase(0)]})
    oracle.assert_same(perturbed.state_dict(), plain.state_dict())


def test_a_new_parameter_can_be_made_from_a_weight():
    class Module(Regression):
        def on_train_end(self):
            self.copies = [nn.Parameter(self.net[0].weight)]

    regression.fit(module := Module())
    assert oracle.is_24_both_ways(module.copies[0])


@pytest.mark.parametrize("undo", [restore, convert])
def test_layers_that_are_taken_out_of_the_run_are_named(undo):
    class Module(Regression):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                undo(self.net)

    with pytest.warns(Sparse24Warning, match=r"restored or converted again.*net\.0, net\.2"):
        callback = regression.fit(Module())
    assert callback.stats["sp24/enabled"] == 0


@pytest.mark.parametrize("assign", [False, True])
def test_dense_weights_loaded_as_training_ends_get_their_own_mask(assign):
    dense = models.mlp().state_dict()

    class Module(Regression):
        def on_train_end(self):
            self.net.load_state_dict(copy.deepcopy(dense), assign=assign)

    with pytest.warns(Sparse24Warning, match=r"cut them by magnitude: net\.0, net\.2"):
        regression.fit(module := Module())
    assert module.net[0].weight.equal(dense["0.weight"] * oracle.optimal_mask(dense["0.weight"]))
    assert {type(it) for it in module.parameters()} == {nn.Parameter}


def test_a_schedule_free_optimizer_ends_24_in_both_of_its_modes(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")
    model, callback = small_llama(), Sparse24TrainerCallback()
    make = lambda parameters: schedulefree.AdamWScheduleFree(parameters, 1e-2)  # noqa: E731
    trainer = models.hf_trainer(model, [callback], tmp_path, make_optimizer=make)
    trainer.train()
    trained = weights(model)
    trainer.optimizer.eval()
    assert is_24(model)
    assert not all(map(torch.equal, trained.values(), weights(model).values()))


def test_a_checkpoint_that_other_code_unmasks_is_named(tmp_path):
    class Module(Regression):
        def state_dict(self):
            return {key: it + 1 for key, it in super().state_dict().items()}

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path)
    trainer = models.lightning_trainer([Sparse24Callback(), saver], enable_checkpointing=True)
    with pytest.warns(Sparse24Warning, match=r"not in the checkpoint.*net\.0, net\.2"):
        trainer.fit(Module())


def test_a_run_that_diverges_does_not_claim_a_24_model():
    with pytest.warns(Sparse24Warning, match=r"should be 2:4, and are not: net\.0"):
        regression.fit(Regression(lr=1e30))
