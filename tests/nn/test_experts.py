"""Converted stacks of experts, against the model's own code on masked weights."""

import copy
import io

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sp24 import (
    Sparse24Linear,
    Sparse24Warning,
    backends,
    convert,
    merge_lora,
    pack_for_inference,
    prune,
    restore,
    save_packed,
    set_sparsity,
)
from tests import oracle
from tests.mixtures import (
    are_24,
    experts_of,
    families,
    masked_copy,
    mixture,
    pruned_by_magnitude,
    routed,
    stacks,
    wide_mixture,
)

pytestmark = pytest.mark.filterwarnings("ignore:The state dict of a converted model")
IDS = torch.randint(64, (3, 11), generator=torch.Generator().manual_seed(0))
layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])


@pytest.fixture(params=["reference", "dense"])
def backend(request, monkeypatch, undecided):
    """A GPU gets the dense backend for such sizes. torch has its grouped GEMM for the CPU too."""
    monkeypatch.setattr(backends, "for_experts", lambda *_: request.param)
    monkeypatch.setitem(backends.BACKENDS, "dense", backends.BACKENDS["reference"])
    return request.param


def loss_and_gradients(model):
    loss = model(IDS, labels=IDS).loss
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return {"loss": loss.detach(), **dict(zip(names, gradients, strict=True))}


def some_routing(tokens=40):
    """The last expert gets no token."""
    return torch.rand(tokens, 3).topk(2).indices


@families
@pytest.mark.parametrize("pattern", ["transposable", "rowwise"])
@pytest.mark.parametrize("gradient", ["ste", "dense"])
def test_the_loss_and_every_gradient_equal_masked_dense(family, pattern, gradient, backend):
    reference = masked_copy(model := mixture(family), pattern)
    report = convert(model, pattern=pattern, gradient=gradient)
    expected, weights = loss_and_gradients(reference), dict(reference.named_parameters())
    selected = [layer.name + ".weight" * (not layer.experts) for layer in report.converted]
    assert {*selected} == stacks(model).keys() | {
        name for name in weights if "shared_expert" in name
    }
    for name in selected if gradient == "dense" else ():
        expected[name] *= weights[name] != 0
    torch.testing.assert_close(loss_and_gradients(model), expected, rtol=1e-4, atol=1e-5)
    assert {(layer.backend, layer.calls) for layer in report.converted if layer.experts} == {
        (backend, 1)
    }


@layouts
@given(choices=st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=1))
@settings(max_examples=25)
def test_any_routing_is_right_with_none_one_or_all_of_the_tokens(family, backend, choices):
    reference = masked_copy(model := mixture(family))
    reference.set_experts_implementation("batched_mm")
    convert(model)
    found, expected = (
        routed(experts_of(network), torch.tensor(choices)) for network in (model, reference)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_generating_and_an_empty_batch(backend):
    reference = masked_copy(model := mixture())
    convert(model)
    with torch.inference_mode():
        found, wanted = (
            network.generate(IDS[:1], max_new_tokens=3) for network in (model, reference)
        )
    assert found.equal(wanted)
    assert not any(tensor.any() for tensor in routed(experts_of(model), some_routing(0)))


def test_the_index_after_the_last_expert_stands_for_none(backend):
    convert(model := mixture())
    experts, x, scores = experts_of(model), torch.randn(9, 16), torch.rand(9, 2)
    indices = torch.stack((torch.arange(9) % 4, torch.full((9,), 4)), 1)
    torch.testing.assert_close(
        experts(x, indices, scores), experts(x, indices[:, :1], scores[:, :1])
    )


@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_accurate_as_the_models_own_code(family, dtype, device):
    model, indices = mixture(family).to(device, dtype), some_routing(200)
    (reference := masked_copy(model)).set_experts_implementation("eager")
    convert(model)
    found, plain = (routed(experts_of(network), indices, dtype) for network in (model, reference))
    exact = routed(experts_of(reference.double()), indices, torch.float64)
    for ours, theirs, wanted in zip(found, plain, exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
    oracle.assert_same(routed(experts_of(model), indices, dtype), found)


@layouts
def test_autocast_multiplies_in_16_bits_and_gives_fp32_gradients(family, backend):
    reference, indices = masked_copy(model := mixture(family)), some_routing()
    convert(model)
    with torch.autocast("cpu", torch.bfloat16):
        found = routed(experts_of(model), indices)
    for ours, wanted in zip(found[:4], routed(experts_of(reference), indices), strict=False):
        assert ours.dtype == torch.float32
        assert 1e-4 < (ours - wanted).norm() / wanted.norm() < 0.03


def test_experts_whose_forward_is_patched_later_run_it_on_masked_stacks(monkeypatch):
    reference, indices = masked_copy(model := mixture()), some_routing()
    convert(model)
    dense_class = type(experts_of(reference))
    forward = dense_class.forward
    monkeypatch.setattr(dense_class, "forward", lambda *args: 2 * forward(*args))
    with pytest.warns(Sparse24Warning, match="run on dense kernels"):
        found = routed(experts_of(model), indices)
    torch.testing.assert_close(found[:2], routed(experts_of(reference), indices)[:2])


def test_packed_experts_whose_forward_is_patched_refuse_to_run(monkeypatch):
    pack_for_inference(model := pruned_by_magnitude(wide_mixture("mixtral").bfloat16()))
    monkeypatch.setattr(experts_of(model).dense_class, "forward", lambda *args: None)
    with pytest.raises(RuntimeError, match=r"Call restore\(model\) first"):
        model(IDS)


def test_in_fp8_an_expert_that_runs_alone_gets_what_its_layers_would():
    model, indices = mixture(), torch.ones(16, 1).long()
    convert(model, fp8=True, backend="reference")
    experts_of(model)._fusible_activation = lambda: None  # fused, the scales come from bounds
    experts, x = experts_of(model), torch.randn(16, 16, requires_grad=True)
    first, last = (Sparse24Linear(16, n, False, fp8=True, backend="reference") for n in (32, 16))
    first.weight.data, last.weight.data = experts.gate_up_proj.data[1], experts.down_proj.data[1]
    y = experts(x, indices, torch.ones(16, 1))
    wanted = last(experts._apply_gate(first(x)))
    found = torch.autograd.grad(y.square().sum(), (x, experts.gate_up_proj))
    expected = torch.autograd.grad(wanted.square().sum(), (x, first.weight))
    oracle.assert_same((y, found[0], found[1][1]), (wanted, *expected))


@layouts
def test_the_estimated_wgrad_is_unbiased_for_every_expert(family):
    reference, indices = masked_copy(model := mixture(family)), some_routing(13)
    convert(model, weight_grad="mvue")
    exact = routed(experts_of(reference), indices)[3]
    draws = torch.stack([routed(experts_of(model), indices)[3] for _ in range(100)])
    assert not draws[:, 3].any()
    one, mean = ((estimate - exact)[:3].norm(dim=(1, 2)) for estimate in (draws[0], draws.mean(0)))
    assert (mean < 0.25 * one).all()


@layouts
def test_a_sparse_dgrad_leaves_the_forward_pass_exact(family, in_a_run):
    reference, indices = copy.deepcopy(model := mixture(family)), some_routing()
    in_a_run(model, gemms="dgrad", layers="*.down_proj")
    y, grad_x, *_ = routed(experts_of(model), indices)
    torch.testing.assert_close(y, routed(experts_of(reference), indices)[0])
    for matrix in list(stacks(reference).values())[1]:
        matrix *= oracle.rowwise_mask(matrix.t()).t()
    torch.testing.assert_close(grad_x, routed(experts_of(reference), indices)[1])


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gpt_oss", "dense"), ("qwen3_moe", "reference"), ("llama4_text", "reference")],
    indirect=["backend"],
)
def test_one_graph_serves_any_routing(family, backend):
    reference = masked_copy(model := mixture(family))
    report = convert(model)
    blocks = [getattr(network.model.layers[0], "mlp", None) for network in (model, reference)]
    blocks = (
        blocks
        if all(blocks)
        else [network.model.layers[0].feed_forward for network in (model, reference)]
    )
    torch.compiler.reset()
    blocks[0].compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in torch.randn(2, 3, 8, 16):
            results = []
            for block in blocks:
                y = block(x.requires_grad_())
                y = y[0] if isinstance(y, tuple) else y
                leaves = x, *block.parameters()
                results.append((y, *torch.autograd.grad(y.square().sum(), leaves)))
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert {layer.calls for layer in report.converted} == {2}


@families
def test_copies_switching_off_and_restoring(family):
    dense = copy.deepcopy(model := mixture(family))
    classes, sparse = list(map(type, model.modules())), masked_copy(model)(IDS).logits
    convert(model)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        torch.testing.assert_close(other(IDS).logits, sparse)
        assert set_sparsity(other, False) >= 2
        oracle.assert_same(other(IDS).logits, dense(IDS).logits)
    assert "2:4 weight" in repr(model)
    oracle.assert_same(model.state_dict(), dense.state_dict())
    model(IDS)
    restore(model)
    assert list(map(type, model.modules())) == classes
    assert not any("sp24" in key for module in model.modules() for key in vars(module))
    oracle.assert_same(model.state_dict(), masked_copy(dense).state_dict())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"layers": "*.experts.down_proj"}, [False, True]),
        ({"exclude": "*.down_proj"}, [True, False]),
        ({"layers": "mlp"}, [True, True]),
        ({"layers": "all", "exclude": "*.experts"}, [False, False]),
        ({"layers": lambda _, layer: len(layer.weight.shape) == 2 or 1 / 0}, [False, False]),
    ],
    ids=["a stack's name", "the other's", "mlp", "the module", "a callable"],
)
def test_a_selection_can_name_the_stacks(options, expected):
    convert(model := mixture(), **options)
    before = model(IDS).logits
    restore(model)
    assert are_24(model) == expected
    torch.testing.assert_close(model(IDS).logits, before)


def doubled(model, monkeypatch):
    forward = (cls := type(experts_of(model))).forward
    monkeypatch.setattr(cls, "forward", lambda *args: 2 * forward(*args))


def with_dropout(model, monkeypatch):
    forward = (cls := type(experts_of(model))).forward
    monkeypatch.setattr(
        cls, "forward", lambda self, *args: torch.dropout(forward(self, *args), 0.5, self.training)
    )


def with_own_implementation(model, monkeypatch):
    moe = transformers.integrations.moe
    registry = moe.ALL_EXPERTS_FUNCTIONS._global_mapping
    monkeypatch.setitem(registry, "own", lambda *args: -moe.batched_mm_experts_forward(*args))
    model.config._experts_implementation = "own"


def wrapped(model, _):
    experts_of(model).forward = experts_of(model).forward


def adapted(model, _):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (doubled, "MixtralExperts may compute more"),
        (with_dropout, "MixtralExperts may compute more"),
        (with_own_implementation, "MixtralExperts may compute more"),
        (wrapped, "another tool has replaced"),
        (adapted, "they have an adapter"),
    ],
)
def test_experts_that_we_would_change_stay_dense_and_say_why(change, reason, monkeypatch):
    change(model := mixture(), monkeypatch)
    state = torch.get_rng_state()
    with pytest.warns(Sparse24Warning, match=rf"stay dense \({reason}.*gate_up_proj"):
        report = convert(model, "all")
    assert not any(layer.experts for layer in report.converted)
    assert torch.get_rng_state().equal(state)


def with_adapters(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def test_experts_that_get_an_adapter_are_no_longer_converted():
    convert(model := mixture())
    converted = model(IDS).logits
    with pytest.warns(Sparse24Warning, match="get an adapter are no longer converted"):
        adapted = with_adapters(model)
    with adapted.disable_adapter():
        torch.testing.assert_close(adapted(IDS).logits, converted, rtol=1e-4, atol=1e-4)
    before = adapted(IDS).logits
    assert restore(adapted) == 0
    torch.testing.assert_close(adapted.merge_and_unload()(IDS).logits, before, rtol=1e-4, atol=1e-4)


@layouts
def test_merging_adapters_keeps_the_zeros_of_stacks(family):
    base = masked_copy(mixture(family), "rowwise")
    adapted = with_adapters(copy.deepcopy(base))
    whole = copy.deepcopy(adapted).merge_and_unload()
    with pytest.warns(Sparse24Warning, match="Keeping 2 layers 2:4"):
        merged = merge_lora(adapted).model
    for name, before in stacks(base).items():
        oracle.assert_same(stacks(merged)[name], stacks(whole)[name] * (before != 0))


def test_a_stack_that_is_given_other_strides_computes_but_cannot_be_masked(backend):
    convert(model := mixture())
    expected, stack = model(IDS).logits, experts_of(model).down_proj
    stack.data = stack.data.mT.contiguous().mT
    torch.testing.assert_close(model(IDS).logits, expected)
    with pytest.raises(ValueError, match="has to be contiguous"):
        restore(model)


def test_tiles_may_not_straddle_experts():
    with pytest.raises(ValueError, match="not multiples of four"):
        convert(mixture(intermediate_size=5), "mlp")


def test_a_model_on_the_meta_device_can_be_surveyed():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig())
        assert convert(model).coverage > 0.9


def test_what_cannot_take_converted_experts_says_so(tmp_path):
    convert(model := mixture().bfloat16())
    with pytest.raises(ValueError, match=r"experts.gate_up_proj.*restore\(model\)"):
        save_packed(model, tmp_path / "packed")
    with pytest.warns(Sparse24Warning, match="experts take their full memory"):
        assert "0 of 7 linear layers are packed" in str(pack_for_inference(model))
    with pytest.raises(ValueError, match="The model is converted"):
        prune(model, [IDS])
    call = torch.randn(2, 16).bfloat16(), torch.zeros(2, 1).long(), torch.ones(2, 1)
    with pytest.raises(RuntimeError, match="cannot pass through 2:4 stacked experts"):
        torch.func.grad(lambda x: experts_of(model)(x, *call[1:]).sum())(call[0])


@pytest.mark.gpu
def test_it_says_why_it_has_no_speed_up(undecided):
    convert(model := mixture().to("cuda", torch.bfloat16))
    with pytest.warns(Sparse24Warning, match=r"no speed-up: .*(multiples of 64|a Hopper GPU)"):
        model(IDS.cuda())
