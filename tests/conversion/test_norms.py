"""The fused norms, against torch's own norms in fp64 and against each model's own code."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import convert, restore, set_sparsity
from lightning_sp24.backends.base import Norm
from lightning_sp24.core.norm import normalize
from tests import models
from tests.backends.test_program import assert_two_well_formed
from tests.conversion.test_families import DECODER, TEXT, VISION, hf, images, tokens
from tests.core.test_mlp import relative_error
from tests.nn.test_adapters import adapt

DTYPES = torch.bfloat16, torch.float16, torch.float32
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Each family's model, and how many of a block's norms only linear layers read.
FAMILIES = {
    "llama": (models.llama, 2),
    "mistral": (hf("MistralForCausalLM", DECODER), 2),
    "qwen2": (hf("Qwen2ForCausalLM", DECODER), 2),
    "qwen3": (hf("Qwen3ForCausalLM", DECODER, head_dim=16), 2),
    "qwen3 mixture": (hf("Qwen3MoeForCausalLM", DECODER | MIXTURE), 1),
    "gemma": (hf("GemmaForCausalLM", DECODER, head_dim=8), 2),
    "gemma2": (hf("Gemma2ForCausalLM", DECODER, head_dim=8), 2),
    "gemma3": (hf("Gemma3ForCausalLM", DECODER, head_dim=8), 2),
    "phi": (hf("PhiForCausalLM", DECODER), 1),
    "phi3": (hf("Phi3ForCausalLM", DECODER), 2),
    "olmo": (hf("OlmoForCausalLM", DECODER), 2),
    "olmo2": (hf("Olmo2ForCausalLM", DECODER), 0),
    "granite": (hf("GraniteForCausalLM", DECODER), 0),  # its norm is known, and its block is not
    "bert": (hf("BertForMaskedLM", TEXT), 0),
    "vit": (hf("ViTForImageClassification", VISION), 2),
}


def backend_on(device):
    return "native" if device == "cuda" else "reference"


def with_gradients(function, *tensors):
    *inputs, upstream = tensors
    y = function(*inputs)
    return y, *torch.autograd.grad(y, [x for x in inputs if x is not None], upstream.to(y.dtype))


@pytest.mark.parametrize("kind", ["rms", "one plus", "layer", "bare layer"])
@pytest.mark.parametrize(
    "shape", [(1, 8), (5, 7, 24), (3001, 128), (37, 264), (1300, 576), (700, 3584), (9, 8192)]
)
def test_values_and_gradients_are_torchs(device, kind, shape):
    centers, width = kind.endswith("layer"), shape[-1]

    def exact(x, weight, bias):
        if centers:
            return F.layer_norm(x, (width,), weight, bias, 1e-3)
        return F.rms_norm(x, (width,), weight + (kind == "one plus"), 1e-3)

    combinations = list(itertools.product(DTYPES, repeat=3))
    for source, result, stored in combinations if device == "cuda" else combinations[4::11]:
        x = (torch.randn(shape) * 3 + 20).to(device, source).requires_grad_()
        parameters = torch.randn(2 * width + 1, dtype=stored, device=device, requires_grad=True)
        weight, bias = parameters[1:].chunk(2)  # misaligned, as in a flat parameter
        weight, bias = None if kind == "bare layer" else weight, bias if kind == "layer" else None
        tensors = x, weight, bias, torch.randn(shape).to(device, result)
        how = Norm(result, 1e-3, centers, kind == "one plus")
        found = with_gradients(lambda *t, how=how: normalize(backend_on(device), how, *t), *tensors)
        expected = with_gradients(exact, *[t if t is None else t.double() for t in tensors])
        assert [part.dtype for part in found] == [result, source, stored, stored][: len(found)]
        for ours, wanted in zip(found, expected, strict=True):
            assert relative_error(ours, wanted) < torch.finfo(ours.dtype).eps + 1e-5


def test_it_has_a_second_derivative(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 16), 16))

    def penalty_gradients(y):
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    ours = normalize(backend_on(device), Norm(x.dtype, 1e-5, True, False), x, weight, None)
    expected = penalty_gradients(F.layer_norm(x, (16,), weight))
    torch.testing.assert_close(penalty_gradients(ours), expected, rtol=1e-3, atol=1e-4)


def test_each_pass_is_one_c_call(c_calls):
    x, weight = torch.randn(3, 5, 16, requires_grad=True), nn.Parameter(torch.ones(16))
    normalize("native", Norm(torch.bfloat16, 1e-5, False, False), x, weight, None).sum().backward()
    assert_two_well_formed(c_calls)


def trained(make, device):
    model = make().to(device).train()
    for name, parameter in model.named_parameters():
        if "norm" in name.lower():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def step(model, batch, autocast):
    """The loss and the gradients, and for each fused norm whether it rounds its input's dtype."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    norms = [node for node in nodes if node.name() == "_NormalizeBackward"]
    narrows = [node.how.dtype.itemsize < node.saved_tensors[0].itemsize for node in norms]
    loss.backward()
    gradients = [part.grad.flatten() for part in model.parameters() if part.grad is not None]
    return (loss, torch.cat(gradients)), narrows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_its_own_code(device, run_of, family):
    (make, narrowed), batch = FAMILIES[family], images() if family == "vit" else tokens()
    twin = copy.deepcopy(model := trained(make, device))
    run_of(model, recipe="dense", backend=backend_on(device))
    for autocast in (False, True) if device == "cpu" else (True,):
        (found, narrows), (expected, _) = (step(net, batch, autocast) for net in (model, twin))
        assert len(narrows) >= (3 if family == "phi" else 4)
        assert max(map(relative_error, found, expected)) < (0.03 if autocast else 1e-5)
        assert sum(narrows) == 2 * narrowed * autocast


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_first_call(device, run_of, reentrant):
    twin, batch = copy.deepcopy(model := trained(models.llama, device)), tokens()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run_of(model, recipe="dense", backend=backend_on(device))
    found, expected = (step(net, batch, autocast=True)[0] for net in (model, twin))
    assert max(map(relative_error, found, expected)) < 0.03


def converted_llama(lora=None):
    model = trained(models.llama, "cpu")
    if lora is not None:
        adapt(model, ["q_proj", "up_proj"], **lora).enable_input_require_grads()
    convert(model, "all", backend="reference")
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.input_layernorm.register_forward_hook(lambda *_: None),
        lambda block: block.mlp.register_forward_pre_hook(lambda *_: None),
        lambda block: block.self_attn.k_proj.register_forward_pre_hook(lambda *_: None),
        lambda block: setattr(block, "mlp", nn.Identity()),
        lambda block: setattr(block.mlp, "up_proj", nn.Linear(32, 80)),
    ],
)
def test_a_result_that_other_code_may_read_stays_in_fp32(change):
    change((model := converted_llama()).model.layers[0])
    assert sum(step(model, tokens(), autocast=True)[1]) in (2, 3)  # of the 4


@pytest.mark.parametrize(("lora", "narrowed"), [({}, 4), ({"use_dora": True}, 0)])
def test_only_plain_adapters_are_given_16_bits(lora, narrowed):
    assert sum(step(converted_llama(lora), tokens(), autocast=True)[1]) == narrowed


def test_a_patched_norm_runs_its_patch(monkeypatch):
    model = converted_llama()
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x * self.weight)
    assert step(model, tokens(), autocast=False)[1] == []
    convert(model, "all", backend="reference")
    assert step(model, tokens(), autocast=False)[1] == []


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm((16, 16)), nn.RMSNorm(16), nn.LayerNorm(16, dtype=torch.float64)],
    ids=["two axes", "no eps", "fp64"],
)
def test_other_norms_run_their_own_code(norm):
    model = nn.Sequential(models.mlp(), norm).to(norm.weight.dtype)
    convert(model, backend="reference")
    assert "Normalize" not in model(torch.randn(16, 16, dtype=norm.weight.dtype)).grad_fn.name()


def test_evaluation_dense_layers_copies_and_the_restored_model_have_plain_norms():
    model, batch = converted_llama(), tokens()
    assert len(step(model, batch, autocast=False)[1]) == 5
    assert step(pickle.loads(pickle.dumps(model)), batch, autocast=False)[1] == []
    assert step(model.eval(), batch, autocast=False)[1] == []
    set_sparsity(model.train(), False)
    assert step(model, batch, autocast=False)[1] == []
    restore(model)
    assert vars(model.model.norm).keys() == vars(models.llama().model.norm).keys()
