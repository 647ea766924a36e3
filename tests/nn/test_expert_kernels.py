"""Stacked experts at sizes that our kernels take."""

import copy
import itertools
from array import array

import pytest
import torch

from lightning_sp24 import backends, convert
from lightning_sp24.backends import grouped, noise
from tests import oracle
from tests.backends.test_kernels import needs_hopper
from tests.backends.test_program import fields_by_operation
from tests.mixtures import experts_of, families, masked_copy, routed, wide_mixture

on_hopper = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])]
)
# Fused, with biases and an activation of its own, and fused with transposed weights.
layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
SETTINGS = [
    {},
    {"pattern": "rowwise", "gradient": "dense"},
    {"pattern": "rowwise", "fp8": True},
    {"weight_grad": "mvue"},
    {"fp8": True},
    {"fp8": True, "weight_grad": "mvue"},
    {"gemms": "dgrad+wgrad"},
    {"gemms": "dgrad+wgrad", "fp8": "all"},
    {"gemms": "", "fp8": "all"},
    {"layers": "*.experts.down_proj"},
    {"gemms": "forward+auto+wgrad", "pattern": "rowwise", "fp8": True},
]


def choices(tokens=300):
    """Of four experts, one gets all tokens, one a single one, and one none."""
    second = torch.full((tokens,), 3).index_fill_(0, torch.tensor([7]), 1)
    return torch.stack((torch.zeros_like(second), second), 1)


def converted(model, options, **more):
    options = options | more
    gemms, model = options.pop("gemms", None), copy.deepcopy(model)
    report = convert(model, **options)
    if gemms is not None:
        for state in experts_of(model).sp24_stacks.values():
            state.gemms = state.config.gemms(named=gemms)
    return experts_of(model), [layer for layer in report.converted if layer.experts]


def assert_near(found, wanted, tolerance):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.double() - theirs).norm() <= tolerance * theirs.double().norm()


@on_hopper
@families
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_kernels_are_as_accurate_as_the_models_own_code(family, dtype, device):
    model = wide_mixture(family).to(device, dtype)
    (reference := masked_copy(model)).set_experts_implementation("eager")
    experts, layers = converted(model, {})
    found, plain = (routed(block, choices(), dtype) for block in (experts, experts_of(reference)))
    exact = routed(experts_of(reference.double()), choices(), torch.float64, rounded_to=dtype)
    for ours, theirs, wanted in zip(found, plain, exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
    assert {layer.backend for layer in layers} == {"native"}
    oracle.assert_same(routed(experts, choices(), dtype), found)


@on_hopper
@layouts
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_every_setting_computes_what_the_reference_does(family, options, device):
    model, results = wide_mixture(family).to(device), []
    for backend in ("native", "reference"):
        experts, _ = converted(model, options, backend=backend)
        noise.seek(torch.device(device, 0), 0, 0)
        with torch.autocast(device, torch.bfloat16):
            results.append(routed(experts, choices()))
    # A last bit can change a rounding to FP8, or which of two entries an estimate keeps.
    assert_near(*results, 0.06 if {"fp8", "weight_grad", "gemms"} & options.keys() else 0.005)


@layouts
@pytest.mark.parametrize("options", SETTINGS[2:9], ids=str)
def test_every_setting_stays_near_the_exact_result(family, options):
    model = wide_mixture(family)
    pattern = options.get("pattern", "transposable")
    exact = experts_of(model if "gemms" in options else masked_copy(model, pattern))
    found = routed(converted(model, options, backend="reference")[0], choices(40))
    wanted = routed(exact, choices(40))
    assert_near(found[:1], wanted[:1], 0.1 if "fp8" in options else 1e-5)
    is_estimated = options.get("gemms") or "weight_grad" in options
    assert_near(found[1:], wanted[1:], 0.95 if is_estimated else 0.25)


@on_hopper
@layouts
@pytest.mark.heavy  # capturing needs the caching allocator, which the sanitizer's run is without
@pytest.mark.parametrize("options", [{}, {"fp8": True}], ids=str)
def test_a_captured_graph_serves_any_routing(family, options, device):
    experts, _ = converted(wide_mixture(family).to(device, torch.bfloat16), options)
    with torch.device(device):
        x, scores = torch.randn(300, 128).bfloat16(), torch.rand(300, 2)
        indices = torch.randint(4, (300, 2))
    inputs = (x,) if family == "llama4_text" else (x, indices, scores.requires_grad_())
    leaves = x.requires_grad_(), *inputs[2:], *experts.parameters()

    def call():
        y = experts(*inputs)
        return y.detach(), *torch.autograd.grad(y, leaves, y)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        captured = call()
    indices.copy_(choices())
    graph.replay()
    oracle.assert_same(captured, call())


@on_hopper
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_moe", {"fp8": True}), ("gpt_oss", {})], ids=str
)
def test_compiled_it_runs_the_same_kernels(family, options, device):
    experts, layers = converted(wide_mixture(family).to(device, torch.bfloat16), options)
    eager = routed(experts, choices(), torch.bfloat16)
    torch.compiler.reset()
    experts.compile(fullgraph=True)
    assert_near(routed(experts, choices(), torch.bfloat16), eager, 0.02)
    assert {(layer.backend, layer.calls) for layer in layers} == {("native", 2)}


@layouts
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_every_launch_fits_the_header(family, options, c_calls, monkeypatch):
    monkeypatch.setattr(backends, "for_masks", lambda *_: "native")
    experts, _ = converted(wide_mixture(family).bfloat16(), options)
    routed(experts, choices(40), torch.bfloat16)
    fields, launches = fields_by_operation(), [array("q", code) for code, _ in c_calls]
    assert all(words[1] == len(fields[words[0]]) for words in launches)
    assert sum(words[0] == grouped.Operation.GROUPED_GEMM for words in launches) == 6


@pytest.mark.parametrize("learning", list(itertools.product([False, True], repeat=4)), ids=str)
def test_any_of_the_inputs_and_stacks_may_be_frozen(learning):
    model, results = wide_mixture("mixtral"), []
    x, scores = torch.randn(40, 128), torch.rand(40, 2)
    for experts in (converted(model, {})[0], experts_of(masked_copy(model))):
        tensors = x.clone(), scores.clone(), *experts.parameters()
        leaves = [
            tensor
            for tensor, on in zip(tensors, learning, strict=True)
            if tensor.requires_grad_(on).requires_grad
        ]
        y = experts(tensors[0], choices(40), tensors[1])
        results.append((y, *(torch.autograd.grad(y, leaves, x) if leaves else ())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@families
def test_the_report_says_which_experts_are_not_fused(family):
    report = convert(wide_mixture(family))
    assert ("the experts have biases" in str(report)) == (family == "gpt_oss")


def test_an_activation_that_is_replaced_or_hooked_later_is_the_one_that_runs():
    model = wide_mixture("mixtral")
    pair = converted(model, {})[0], experts_of(masked_copy(model))
    for change in (
        lambda block: block.act_fn.register_forward_hook(lambda *call: -call[2]),
        lambda block: setattr(block, "act_fn", torch.nn.Tanh()),
    ):
        list(map(change, pair))
        torch.testing.assert_close(
            *(routed(block, choices(40)) for block in pair), rtol=1e-4, atol=1e-4
        )


def test_backward_can_be_repeated_on_a_retained_graph():
    experts, _ = converted(wide_mixture("mixtral"), {})
    y = experts(torch.randn(40, 128), choices(40), torch.rand(40, 2)).sum()
    first = torch.autograd.grad(y, list(experts.parameters()), retain_graph=True)
    oracle.assert_same(torch.autograd.grad(y, list(experts.parameters())), first)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((5, 128), (4, 2), (4, 2)), r"\[tokens, width\] inputs"),
        (((4, 128), (4, 2), (4, 1)), r"\[tokens, width\] inputs"),
        (((4, 64), (4, 2), (4, 2)), "128 input features got an input"),
    ],
)
def test_arguments_that_do_not_fit_never_reach_a_kernel(shapes, message):
    experts, _ = converted(wide_mixture("mixtral"), {})
    with pytest.raises(RuntimeError, match=message):
        experts(torch.randn(shapes[0]), torch.zeros(shapes[1]).long(), torch.rand(shapes[2]))
