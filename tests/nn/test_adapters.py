"""LoRA inside the fused block, against PEFT's own code."""

import copy
import pickle
from collections import OrderedDict
from functools import partial

import peft
import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_sp24 import backends, convert, restore
from lightning_sp24.backends.base import FP8_FORWARD, Forms, LowRank
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.conversion.convert import sparse_layers
from lightning_sp24.core import linear
from tests import models, oracle
from tests.backends.test_program import assert_two_well_formed
from tests.conversion.test_fusion import Graphs, plans
from tests.core.test_mlp import (
    Gated,
    Joined,
    Plain,
    compiled_with_checkpointing,
    data,
    is_fused,
    relative_error,
    results,
)

ALL = ["gate", "up", "down"]
RECIPES = [
    {"recipe": "speedup"},
    {"recipe": "speedup", "fp8": "all"},
    {"recipe": "dense"},
    {"recipe": "sparse"},
    {"recipe": "sparse", "pattern": "rowwise", "fp8": True},
]


class Single(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(48, 48)

    def forward(self, x):
        return self.up(x)


def adapt(model, targets=ALL, name="default", **options):
    options = {"r": 8, "lora_alpha": 12, "init_lora_weights": False} | options
    config = peft.LoraConfig(target_modules=targets, **options)
    return peft.inject_adapter_in_model(config, model, name)


def wrappers(model):
    return [module for module in model.modules() if isinstance(module, LoraLinear)]


def with_twin(model, **options):
    """Converts the model, and gives a copy of it that runs PEFT's and torch's code alone."""
    convert(model, ["*.base_layer", *ALL[1:]][: 3 if isinstance(model, Plain) else 1], **options)
    for layer in sparse_layers(model).values():
        layer.prune_()  # as DoRA reads the weight itself
    restore(twin := copy.deepcopy(model))
    return twin


def seeded(run, model, x, upstream, autocast=True):
    torch.manual_seed(1)
    return results(run, model, x, upstream, autocast)


def joined(output):
    """How many adapters the output's autograd node holds."""
    return len(getattr(getattr(output.grad_fn, "plan", None), "adapted", ()))


def assert_agree(model, twin, adapters, input_learns=True):
    x, upstream = data("cpu", 3, 7)
    x.requires_grad_(input_learns)
    ours, expected = (seeded(net, net, x, upstream, autocast=False) for net in (model, twin))
    assert joined(ours[0]) == adapters
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    return ours[0]


@pytest.mark.parametrize("input_learns", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"lora_dropout": 0.3, "use_rslora": True, "r": 3}], ids=str
)
@pytest.mark.parametrize(
    ("kind", "targets"),
    [(Single, ["up"]), (Plain, ALL[1:]), (Gated, ALL), (Gated, ["gate"]), (Gated, ["down"])],
)
def test_values_and_gradients_are_pefts(kind, targets, options, input_learns):
    model = adapt(kind(), targets, **options)
    assert_agree(model, with_twin(model), len(targets), input_learns)


@pytest.mark.parametrize("learning", ["lora_A", "lora_B", "down.lora_B", "up.lora_A", "."])
def test_any_of_the_parameters_may_learn(learning):
    model = adapt(Gated(bias=True), lora_dropout=0.3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(learning in name)
    assert_agree(model, with_twin(model), 3, input_learns=False)


def test_it_follows_the_adapters_as_they_are_switched():
    with pytest.warns(UserWarning, match="Already found"):
        model = adapt(adapt(Gated(), lora_dropout=0.3), ["up", "down"], "second", r=4)
    twin = with_twin(model)
    for switch, adapters in (
        (lambda layer: layer.set_adapter(["default", "second"]), 5),
        (lambda layer: layer.scale_layer(0.5), 5),
        (lambda layer: layer.eval(), 5),
        (lambda layer: layer.set_adapter("second"), 2),
        (lambda layer: layer.enable_adapters(False), 0),
        (lambda layer: layer.enable_adapters(True), 2),
    ):
        for layer in wrappers(model) + wrappers(twin):
            switch(layer)
        assert is_fused(assert_agree(model, twin, adapters))


def test_merged_adapters_are_not_added_again(run_of):
    twin = copy.deepcopy(model := adapt(Gated()))
    run_of(model, recipe="dense")
    for layer in wrappers(model) + wrappers(twin):
        layer.merge()
        layer.requires_grad_(False)
    assert is_fused(assert_agree(model, twin, 0))
    for layer in wrappers(model) + wrappers(twin):
        layer.enable_adapters(False)  # the next call takes them out of the weights
    assert_agree(model, twin, 0)


def test_an_adapter_that_changes_before_backward_is_refused():
    with_twin(model := adapt(Gated()))
    y = model(torch.randn(3, 48))
    model.up.lora_B.default.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def doubling(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


@pytest.mark.parametrize("kind", [Single, Gated])
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"use_dora": True}, id),
        ({"lora_bias": True}, id),
        ({"lora_dropout": 1.0}, id),
        ({}, lambda layer: doubling(layer.lora_A.default)),
        ({}, lambda layer: doubling(layer.lora_dropout.default)),
        ({}, lambda layer: doubling(layer.base_layer)),
        ({}, doubling),
        ({}, lambda layer: layer.lora_dropout.update({"default": nn.Tanh()})),
        ({}, lambda layer: layer.scaling.update(default=torch.tensor(3.0))),
        ({}, lambda layer: setattr(layer, "forward", layer.base_layer)),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
def test_anything_else_is_left_to_peft(kind, options, change):
    twin = with_twin(model := adapt(kind(), ["up"], **options))
    change(model.up), change(twin.up)
    assert not is_fused(assert_agree(model, twin, 0))


def test_a_batch_may_mix_adapters():
    twin, x = with_twin(model := adapt(Single())), torch.randn(2, 48)
    names = ["__base__", "default"]
    torch.testing.assert_close(model.up(x, adapter_names=names), twin.up(x, adapter_names=names))


def in_16_bits(model):
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if "lora" in name else parameter.data.bfloat16()
    return model


def test_fp32_adapters_stay_fp32_without_autocast():
    model, x = in_16_bits(adapt(Gated())), torch.randn(8, 48).bfloat16()
    report = convert(model)
    assert joined(model(x)) == 0
    assert "differ in settings or dtype" in str(report)
    with torch.autocast("cpu", torch.bfloat16):
        assert joined(model(x)) == 3


def test_copies_and_the_restored_model_keep_no_trace():
    attributes = set(vars((model := adapt(Gated())).up))
    convert(model)
    copied = pickle.loads(pickle.dumps(model))
    restore(model), restore(copied)
    assert set(vars(model.up)) == set(vars(copied.up)) == attributes


@pytest.mark.parametrize(
    ("kind", "rank", "dropout"), [(Single, 4, 0.2), (Gated, 16, 0), (Gated, 8, 0.2), (Joined, 8, 0)]
)
@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_it_is_as_accurate_as_peft_on_the_same_layers(device, run_of, kind, rank, dropout, options):
    """The oracle is PEFT's code in fp32, which draws the same dropout."""
    model = in_16_bits(adapt(kind(), r=rank, lora_dropout=dropout)).to(device)
    x, upstream = data(device, 3, 43)
    backend = "native" if device == "cuda" else "auto"  # or narrow layers alone would stay dense
    run_of(model, layers="all" if kind is Gated else "*.base_layer", backend=backend, **options)
    restore(exact := copy.deepcopy(model).float())
    expected = seeded(exact, exact, x, upstream, autocast=False)
    ours = seeded(model, model, x := x.bfloat16(), upstream)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        pefts = seeded(model, model, x, upstream)
    assert (joined(ours[0]), joined(pefts[0])) == (len(wrappers(model)), 0)
    for found, unfused, wanted in zip(ours, pefts, expected, strict=True):
        assert found.dtype == unfused.dtype
        assert relative_error(found, wanted) < 1.5 * relative_error(unfused, wanted) + 2e-3


@pytest.mark.parametrize("fewest_outputs", [0, 1 << 30], ids=["native", "dense"])
@pytest.mark.parametrize(
    ("kind", "rank", "dropout"), [(Single, 3, 0.2), (Gated, 16, 0), (Plain, 4, 0.2), (Joined, 8, 0)]
)
@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_each_pass_is_one_c_call(
    run_of, c_calls, monkeypatch, kind, rank, dropout, options, fewest_outputs
):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", fewest_outputs)
    model = adapt(kind(), r=rank, lora_dropout=dropout)
    run_of(model if kind is Plain else in_16_bits(model), layers="*.base_layer", **options)
    c_calls.clear()
    y, *_ = results(model, model, *data("cpu", 3, 43))
    assert joined(y) == len(wrappers(model))
    assert_two_well_formed(c_calls)


def adapted_llama(device="cpu", **options):
    model = adapt(models.llama(), "all-linear", **options).to(device)
    model.enable_input_require_grads()
    return model.train()


def step(model, length=12, autocast=False):
    torch.manual_seed(1)
    ids = torch.randint(models.VOCABULARY, (4, length), device=model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    model.zero_grad()
    loss.backward()
    return loss, *[part.grad for part in model.parameters() if part.requires_grad]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_transformer_joins_the_adapters_of_its_attention_too(run_of, reentrant):
    model = adapted_llama(lora_dropout=0.1)
    expected = step(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run_of(model, recipe="dense")
    for _ in range(2):
        torch.testing.assert_close(found := step(model), expected)
    assert reentrant or sorted(len(plan.adapted) for plan in plans(found[0])) == [1] * 2 + [3] * 4


@pytest.mark.parametrize("options", RECIPES[1::3], ids=str)
def test_a_frozen_weight_is_saved_as_it_is(run_of, options):
    model, x = in_16_bits(adapt(Gated())), torch.randn(3, 48).bfloat16().requires_grad_()
    run_of(model, **options)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)  # torch 2.11 frees a node with its output
    saved = [tensor for tensor in y.grad_fn.saved_tensors if tensor is not None]
    assert {type(tensor) for tensor in saved if tensor.numel() > 48 * 80 / 4} == {nn.Parameter}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_takes_the_scale_of_forward(device, run_of, reentrant, monkeypatch):
    model, (x, upstream) = in_16_bits(adapt(Gated())).to(device), data(device, 32)
    run_of(model, recipe="dense", fp8="all")
    scaled, fp8_scale = [], ReferenceBackend.fp8_scale
    monkeypatch.setattr(
        ReferenceBackend, "fp8_scale", lambda *args: scaled.append(args[1]) or fp8_scale(*args)
    )

    def gradients(run):
        scaled.clear(), model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            run(x).backward(upstream)
        return [part.grad for part in model.parameters() if part.requires_grad]

    for _ in range(3):
        model.up.base_layer.weight.data.mul_(8)  # which leaves no trace
        expected = gradients(model)
        oracle.assert_same(gradients(partial(checkpoint, model, use_reentrant=reentrant)), expected)
    assert device == "cuda" or sum(matrix.numel() == 48 * 80 for matrix in scaled) == 3


def test_recomputation_takes_no_scale_that_was_found_without_the_adapters(device, run_of):
    model, (x, upstream) = in_16_bits(adapt(Gated(), lora_alpha=400)).to(device), data(device, 32)
    run_of(model, recipe="dense", fp8="all")

    def with_a_reference(x):  # as DPO runs one, between forward and backward
        y = checkpoint(model, x, use_reentrant=False)
        for enabled in (False, True):
            with torch.no_grad():
                model(x)
            for layer in wrappers(model):
                layer.enable_adapters(enabled)
        return y

    expected = seeded(model, model, x, upstream)
    for _ in range(2):
        oracle.assert_same(seeded(with_a_reference, model, x, upstream), expected)


@pytest.mark.parametrize(
    ("options", "frozen", "merged"),
    [
        ({}, True, (0, 1, 2)),
        ({"lora_dropout": 0.1}, True, ()),
        ({"r": 72}, True, ()),
        ({}, False, ()),
    ],
)
def test_a_plain_adapter_joins_a_frozen_weights_cast(run_of, options, frozen, merged):
    model = in_16_bits(adapt(Gated(), **options))
    run_of(model if frozen else model.requires_grad_(), recipe="speedup", fp8="all")
    assert seeded(model, model, *data("cpu", 32))[0].grad_fn.plan.merged == merged


def test_an_adapter_far_below_the_rounding_of_fp8_still_counts(device, run_of):
    """The weight's lower bits decide which entries it tips, so on average none of it is lost."""
    model = nn.Sequential(OrderedDict(up=nn.Linear(512, 512, bias=False)))
    layer = in_16_bits(adapt(model, ["up"], lora_alpha=1)).to(device).up
    update = layer.get_delta_weight("default")
    assert update.norm() < 0.1 * layer.weight.norm()
    run_of(model, recipe="dense", fp8="all", layers="*.base_layer")
    with torch.autocast(device, torch.bfloat16):
        adapted = model(x := torch.eye(512, device=device)).float()
        layer.enable_adapters(False)
        change = (adapted - model(x)).t()
    assert (change * update).sum().item() == pytest.approx(update.square().sum().item(), rel=0.03)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "cols", "rank"), [(16, 8, 1), (200, 104, 3), (64, 64, 16), (1030, 2056, 64)]
)
def test_the_merged_cast_is_that_of_the_sum(device, rows, cols, rank, transposed):
    """Small integers make every sum exact."""
    weight, a, b = (
        torch.randint(-7, 8, shape, device=device).float()
        for shape in ((rows, cols), (rank, cols), (rows, rank))
    )
    merged, forms = weight + 0.25 * b @ a, Forms(cast=True, cast_t=True)
    reference = backends.BACKENDS["reference"]
    scale = reference.fp8_scale(merged, FP8_FORWARD)
    expected = reference.prepare(merged, FP8_FORWARD, scale, forms)
    backend = backends.BACKENDS["native"] if device == "cuda" else reference
    weight = weight.t().contiguous().t() if transposed else weight
    for dtype, given in ((torch.bfloat16, None), (torch.float16, scale)):
        update = LowRank(a.to(dtype), b, torch.tensor(0.25, device=device))
        found = backend.cast_merged(weight.to(dtype), update, given, forms)
        assert found.scale == scale
        assert all(map(torch.equal, map(Tensor.float, found[:2]), map(Tensor.float, expected[:2])))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", RECIPES[1:], ids=str)
def test_recomputation_skips_an_output_only_if_nothing_reads_it(
    device, run_of, monkeypatch, options, frozen
):
    model, (x, upstream) = adapt(Gated(), lora_dropout=0.2).to(device), data(device, 32)
    run_of(in_16_bits(model) if frozen else model.requires_grad_(), **options)
    gemms, forward = [], linear.forward
    monkeypatch.setattr(linear, "forward", lambda *args: gemms.append(1) or forward(*args))
    for after, counts in ((torch.neg, [6, 5]), (torch.sin, [8, 6])):  # the sine saves its input

        def run(x, after=after):
            return after(model(x))

        expected = seeded(run, model, x, upstream)
        for count in counts:
            gemms.clear()
            found = seeded(partial(checkpoint, run, use_reentrant=False), model, x, upstream)
            oracle.assert_same(found, expected)
            assert len(gemms) == count or device == "cuda"  # where a pass runs only once


def test_compiled_blocks_share_one_graph(device, run_of):
    model, graphs = in_16_bits(adapted_llama(device, lora_dropout=0.1)), Graphs()
    run_of(model, recipe="dense", fp8="all")
    eager = step(model, autocast=True)
    for block in model.model.layers:
        block.compile(backend=graphs, fullgraph=True)
    assert max(map(relative_error, step(model, autocast=True), eager)) < 0.15
    assert graphs.counts == [1]


def test_a_graph_follows_the_adapters_too():
    torch.compiler.reset()
    twin, (x, upstream) = with_twin(model := adapt(Gated(), lora_dropout=0.3)), data("cpu", 3, 7)
    compiled = compiled_with_checkpointing(model, "cpu")
    for change in (
        lambda layer: layer.lora_A.requires_grad_(False),
        lambda layer: layer.enable_adapters(False),
        lambda layer: setattr(layer, "forward", nn.Linear(48, 80).requires_grad_(False).forward),
    ):
        for network in (model, twin):
            torch.manual_seed(0)
            change(network.up)
        found = seeded(compiled, model, x, upstream, autocast=False)
        expected = seeded(twin, twin, x, upstream, autocast=False)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_new_length_needs_no_new_graph(run_of, c_calls, monkeypatch):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 40 * 48)
    model, graphs = in_16_bits(adapt(Gated(), lora_dropout=0.1)), Graphs()
    run_of(model, recipe="speedup", fp8="all")
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    for tokens in (50, 51, 9, 64, 300):  # torch itself compiles for the first length alone
        results(compiled, model, *data("cpu", tokens))
    assert graphs.counts == [1, 1]
    assert len(c_calls) == 5 * 3  # the input's cast, forward and backward
