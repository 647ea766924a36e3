"""The Lightning callback under each way of writing a training step."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_sp24 import Phase
from tests import oracle
from tests.callbacks.regression import Regression, calls, data, fit, is_24

DECAY = {"schedule": [Phase(0, masked_decay=0.5)]}


@pytest.mark.parametrize("fused", [False, True])
def test_masked_decay_is_unscaled_under_a_grad_scaler(device, fused):
    class Module(Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, fused=fused)

    def train(scale):
        module, scaler = Module(), torch.amp.GradScaler(device, init_scale=scale)
        plugin = MixedPrecision("16-mixed", device, scaler)
        callback = fit(module, device=device, options=DECAY, precision=None, plugins=[plugin])
        return module, callback.stats["sp24/kept_energy"]

    (scaled, energy), (_, expected) = train(1024.0), train(1.0)
    assert is_24(scaled)
    assert energy == pytest.approx(expected, abs=1e-3)
    assert energy > fit(Regression()).stats["sp24/kept_energy"] + 0.04


@pytest.mark.parametrize("gradient", ["ste", "sparse"])
def test_an_fp16_overflow_skips_the_step(device, gradient):
    module, scaler = Regression(), torch.amp.GradScaler(device, init_scale=2.0**40)
    options = {"schedule": [Phase(0, gradient, masked_decay=0.5)]}
    plugins = [MixedPrecision("16-mixed", device, scaler)]
    fit(module, device=device, options=options, precision=None, plugins=plugins, max_steps=2)
    start = Regression().net[0].weight
    oracle.assert_same(module.net[0].weight, start * oracle.optimal_mask(start))
    assert scaler.get_scale() == 2.0**38


class TwoOptimizers(Regression):
    def __init__(self, wrapped):
        super().__init__()
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers(use_pl_optimizer=self.wrapped):
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), self.lr) for index in (0, 2)]


@pytest.mark.parametrize(
    ("wrapped", "length"),
    [
        (True, {"max_steps": 16}),  # `global_step` counts both optimizers
        (True, {"max_steps": -1, "max_epochs": 4}),
        (False, {"max_steps": -1, "max_epochs": 4}),
    ],
)
def test_manual_optimization_with_two_optimizers_equals_one(device, wrapped, length):
    options = {
        "schedule": [Phase(0.25, masked_decay=0.5), Phase(0.75, "dense", mask_interval=None)]
    }
    manual, automatic = TwoOptimizers(wrapped), Regression()
    assert calls(fit(manual, device=device, options=options, **length)) == 6
    fit(automatic, device=device, options=options, max_steps=8)
    oracle.assert_same(manual.state_dict(), automatic.state_dict())


def test_max_steps_that_raw_optimizers_would_never_reach_is_refused():
    with pytest.raises(RuntimeError, match="use_pl_optimizer=False"):
        fit(TwoOptimizers(wrapped=False), max_steps=4, max_epochs=10)


def test_a_closure_that_runs_many_times_sees_fresh_weights():
    class Module(Regression):
        def training_step(self, batch):
            layer = self.net[0]
            masked = layer.weight * oracle.optimal_mask(Regression().net[0].weight)
            torch.testing.assert_close(layer(batch), F.linear(batch, masked, layer.bias))
            return super().training_step(batch)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    assert calls(fit(Module(), max_steps=1, options={"layers": "net.0"})) == 6


def test_iterable_data_of_unknown_length():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data(5))

    class Module(Regression):
        def train_dataloader(self):
            return DataLoader(Stream(), batch_size=None)

    module, length = Module(), {"max_steps": -1, "max_epochs": 1, "accumulate_grad_batches": 2}
    assert calls(fit(module, options={"schedule": [Phase(1)]}, **length)) == 3
    assert is_24(module)
    with pytest.raises(ValueError, match="length is unknown"):
        fit(Module(), options={"schedule": [Phase(0.5)]}, **length)
    with pytest.warns(UserWarning, match="ended after 3 steps, before sparsity started"):
        fit(Module(), options={"schedule": [Phase(9)]}, **length)


@pytest.mark.parametrize("reentrant", [True, False])
def test_one_layer_in_two_checkpointed_regions(device, reentrant):
    class Twice(Regression):
        def region(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.mse_loss(self.region(self.region(batch.requires_grad_())), batch.detach())

    class Checkpointed(Twice):
        def region(self, x):
            return checkpoint(self.net, x, use_reentrant=reentrant)

    options = {"schedule": [Phase(1, mask_interval=2, masked_decay=0.5), Phase(4, "sparse")]}
    modules = Twice(), Checkpointed()
    plain, recomputed = (fit(it, device=device, options=options).stats for it in modules)
    torch.testing.assert_close(*(it.state_dict() for it in modules), rtol=0, atol=1e-4)
    assert recomputed == pytest.approx(plain, abs=1e-4)


def test_a_compiled_module_equals_eager_and_compiles_once_per_phase(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    counter = CompileCounterWithBackend(backend)
    options = {"schedule": [Phase(2, mask_interval=2, masked_decay=0.5), Phase(8, "sparse")]}
    eager, compiled = Regression(), Regression()
    fit(eager, device=device, options=options, max_steps=12)
    wrapped = torch.compile(compiled, backend=counter, fullgraph=True)
    assert calls(fit(wrapped, device=device, options=options, max_steps=12)) == 10
    assert counter.frame_count == 3
    for name, weight in eager.state_dict().items():
        close = torch.isclose(compiled.state_dict()[name], weight, atol=1e-3)
        assert close.float().mean() >= (1 if device == "cpu" else 0.97)


def test_layers_built_in_configure_model():
    class Late(Regression):
        def __init__(self):
            super().__init__()
            self.net = None

        def configure_model(self):
            self.net = Regression().net

    late, early = Late(), Regression()
    fit(late), fit(early)
    assert is_24(late)
    oracle.assert_same(late.state_dict(), early.state_dict())
