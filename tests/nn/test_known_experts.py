"""Which modules of stacked experts are known, and for how long."""

import copy
import functools
import importlib
import inspect
import pickle
import re
import typing
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from lightning_sp24 import convert, pack_for_inference
from lightning_sp24.activations import Activation
from lightning_sp24.conversion.experts import stacks_of
from lightning_sp24.nn import routing
from lightning_sp24.nn.known_experts import recognise
from tests.mixtures import experts_of, mixture, pruned_by_magnitude, wide_mixture

SIZE = re.compile(
    r"(hidden|intermediate|latent|ffn)\w*_(size|dim)$|^d_model$|num\w*_experts$|routed_experts$"
)


def installed_classes():
    """One of the classes in transformers' registry for each distinct code after `__init__`."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for part in path.read_text().split("\n@use_experts_implementation")[1:]:
            layout, name, body = re.match(r"(?s)(.*?)class (\w+)(.*?)\n\n\n", part).groups()
            methods = body.partition("def __init__")[2].partition("    def ")[2]
            found.setdefault((layout, methods), f"{path.parent.name}.{path.stem}.{name}")
    return list(found.values())


def small(path):
    module, _, name = path.rpartition(".")
    cls = getattr(importlib.import_module(f"transformers.models.{module}"), name)
    prefix = name.removesuffix("Experts")
    kind = typing.get_type_hints(cls.__init__).get("config")
    config = (kind or getattr(transformers, f"{prefix}Config"))().get_text_config()
    for key, value in vars(config).items():
        if SIZE.search(key) and not isinstance(value, list):
            vars(config)[key] = 8
    config._experts_implementation = "eager"
    experts = cls(config, 0) if "layer_idx" in inspect.signature(cls).parameters else cls(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter)
    return experts


@pytest.mark.parametrize("path", installed_classes())
def test_each_class_of_the_registry_computes_what_its_layout_says(path):
    known = recognise(experts := small(path))
    first, last = stacks_of(experts)

    def project(stack, rows, chosen):
        y = (stack.matrices[chosen] @ rows.unsqueeze(2)).squeeze(2)
        return y if stack.bias is None else y + stack.bias[chosen]

    def mlp(rows, groups):
        inner = project(first, rows, groups.experts)
        if known.activation is None:
            return project(last, routing.gate(experts, inner), groups.experts)
        gate, *up = inner.chunk(1 + experts.has_gate, dim=1)
        return project(last, known.activation.of(gate) * (up[0] if up else 1), groups.experts)

    scores, chosen = torch.rand(60, first.experts).topk(2)
    x = torch.randn(60, first.in_features) * torch.logspace(-2, 3, 60).unsqueeze(1)
    found, wanted = routing.forward(experts, mlp, x, chosen, scores), experts(x, chosen, scores)
    assert ((found - wanted).norm(dim=1) <= 1e-3 * wanted.norm(dim=1)).all()


class Clamped(MixtralExperts):
    def forward(self, *args):
        return super().forward(*args).clamp(-20, 20)


def wrapped(function):
    return functools.wraps(function)(lambda *args: function(*args).clamp(-20, 20))


def own_implementation(name):
    def change(experts, patch):
        function = wrapped(moe.grouped_mm_experts_forward)
        patch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, name, function)
        experts.config._experts_implementation = name

    return change


def on_class(name):
    return lambda _, patch: patch.setattr(
        MixtralExperts, name, wrapped(getattr(MixtralExperts, name))
    )


def put(name, value):
    return lambda experts, _: setattr(experts, name, value)


VARIANTS = {
    "a subclass": (put("__class__", Clamped), "not one of transformers' own classes"),
    "the class's forward": (on_class("forward"), "`forward` has been replaced"),
    "the class's gate": (on_class("_apply_gate"), "`_apply_gate` has been replaced"),
    "the module's gate": (put("_apply_gate", torch.sin), "`_apply_gate` has been replaced"),
    "a new implementation": (own_implementation("own"), "implementation is not"),
    "a replaced implementation": (own_implementation("batched_mm"), "implementation is not"),
    "a replaced loop": (own_implementation("eager"), "implementation is not"),
    "a softmax over tokens": (put("act_fn", nn.Softmax(0)), "treat each token alone"),
    "a batch norm": (put("act_fn", nn.BatchNorm1d(16)), "treat each token alone"),
    "the activation's forward": (
        lambda experts, _: setattr(experts.act_fn, "forward", lambda x: x / x.max()),
        "treat each token alone",
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_breaks_the_guards_and_is_unknown(name, monkeypatch):
    change, reason = VARIANTS[name]
    known = recognise(experts := experts_of(mixture()))
    assert known.guards.hold()
    change(experts, monkeypatch)
    assert not known.guards.hold()
    assert reason in recognise(experts)


def test_blocks_share_a_graph_that_guards_them(monkeypatch):
    convert(model := mixture(num_hidden_layers=2))
    first, second = (recognise(block.mlp.experts).guards for block in model.model.layers)
    torch.compiler.reset()
    sign = torch.compile(
        lambda guards, x: x if guards.hold() else -x, backend="eager", fullgraph=True
    )
    assert sign(first, one := torch.ones(())) == 1
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert sign(second, one) == 1
    own_implementation("own")(experts_of(model), monkeypatch)
    assert sign(first, one) == -1


def test_a_later_transformers_that_reads_more_is_unknown(monkeypatch):
    def scaled(self, *args):
        return moe.batched_mm_experts_forward(self, *args) * self.output_scale

    monkeypatch.setattr(moe.grouped_mm_experts_forward, "__code__", scaled.__code__)
    assert "output_scale" in recognise(experts_of(mixture()))


def test_hooks_and_transformers_other_implementations_keep_the_grouped_gemms():
    known = recognise(experts := experts_of(model := mixture()))
    experts.act_fn.register_forward_hook(lambda *call: -call[2])
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(implementation)
        assert known.guards.hold()
    assert not known.activation_guards.hold()


@pytest.mark.filterwarnings("ignore:These weights are already")
@pytest.mark.parametrize("prepare", [convert, pack_for_inference])
def test_a_copy_is_guarded_on_its_own_modules(prepare):
    prepare(model := pruned_by_magnitude(wide_mixture("mixtral").bfloat16()))
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        known = (experts := experts_of(copied)).sp24_known
        assert known.activation is Activation.SILU
        assert known.guards.hold()
        experts.act_fn = nn.ReLU()
        assert not known.guards.hold()
