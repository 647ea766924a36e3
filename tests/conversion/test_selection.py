import re
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import Sparse24Callback, Sparse24Warning, convert, set_sparsity
from lightning_sp24.conversion import globs, structure
from lightning_sp24.conversion.selection import Selection
from tests import models
from tests.mixtures import without_layout


@pytest.mark.parametrize(
    ("layers", "exclude", "named"),
    [
        ("auto", None, []),
        (["mlp", "all"], None, []),
        ("*", "0", ["2"]),
        ({"2": "weight", "mlp": "weight"}, None, ["2"]),
        (lambda name, layer: name == "0", None, ["0"]),
    ],
)
def test_a_decision_says_whether_the_user_named_the_layer(layers, exclude, named):
    decisions = Selection(layers, exclude).decide(models.mlp())
    assert [decision.name for decision in decisions if decision.is_named] == named


def warnings_of(model, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = convert(model, *args, **options)
    return report, [
        str(warning.message) for warning in caught if warning.category is Sparse24Warning
    ]


def mixture(name="Qwen3MoeForCausalLM", **overrides):
    cls = getattr(transformers, name)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    return without_layout(
        cls(cls.config_class(**sizes, **experts, num_key_value_heads=2, **overrides))
    )


def bare_attention():
    return nn.ModuleDict({name: nn.Linear(16, 16) for name in ("wq", "wk", "wv", "wo")})


def convolutional(*tail):
    return nn.Sequential(nn.Conv2d(64, 64, 5), nn.Flatten(), *tail, nn.Linear(16, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (mixture, r"attention.*q_proj.*experts lie in 3-D parameters.*layers\.\*\.mlp\.experts"),
        (
            lambda: mixture("Qwen2MoeForCausalLM", shared_expert_intermediate_size=256),
            r"parameters\. The experts lie in 3-D parameters",
        ),
        (bare_attention, r"no MLP.*attention.*wq\.weight, wk\.weight"),
        (lambda: convolutional(nn.Linear(16, 16)), r"no MLP.*stay dense are \*\.weight"),
        (lambda: convolutional(models.mlp()), r"parameters\. The largest that stay dense"),
    ],
    ids=["experts", "shared expert", "attention", "fallback sliver", "MLP sliver"],
)
def test_auto_says_when_it_misses_the_bulk_of_a_model(make, message):
    report, (warning,) = warnings_of(make())
    assert f"covers {report.coverage:.1%} of" in warning
    assert re.search(message, warning)
    assert warnings_of(make(), "all")[1] == []


def test_the_warning_comes_before_any_change():
    model = mixture()
    with warnings.catch_warnings(action="error"), pytest.raises(Sparse24Warning):
        convert(model)
    assert set_sparsity(model, True) == 0


def test_a_callback_warns_once():
    trainer = models.lightning_trainer([Sparse24Callback()], max_steps=2)
    with pytest.warns(Sparse24Warning) as caught:
        trainer.fit(models.LanguageModule(mixture()), models.loader())
    assert sum("3-D parameters" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: models.llama(vocab_size=50_000), {}),
        (lambda: models.llama(vocab_size=50_000, tie_word_embeddings=True), {}),
        (lambda: nn.Sequential(nn.Embedding(9999, 16), models.mlp(), nn.Linear(16, 9999)), {}),
        (lambda: nn.Sequential(nn.Linear(48, 32), nn.Linear(32, 32), nn.Linear(32, 5)), {}),
        (models.llama, {"exclude": ["*.0.mlp", "*.up_proj", "*.gate_proj"]}),
        (bare_attention, {"exclude": "w[qkv]"}),
    ],
)
def test_auto_is_quiet_about_ordinary_models(make, options):
    assert warnings_of(make(), **options)[1] == []


def test_flat_slices_are_counted_as_whole_layers():
    """FSDP1 may leave a rank with none of a weight."""
    expected = warnings_of(mixture())[1]
    model = mixture()
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data = torch.empty(0)
    with pytest.warns(Sparse24Warning) as caught:
        Selection("auto", None).decide(model, allow_sharded=True)
    assert [str(warning.message) for warning in caught] == expected


def test_input_and_output_projections_are_no_mlp():
    model = nn.Sequential(nn.Linear(4, 16), models.mlp(), nn.Linear(16, 4))
    assert [layer.name for layer in convert(model).converted] == ["1.0", "1.2"]


@pytest.mark.parametrize(("between", "count"), [([nn.GELU()], 2), ([], 0)])
def test_a_list_is_an_mlp_only_if_it_reads_as_a_chain(between, count):
    model = nn.ModuleList([nn.Linear(8, 32), *between, nn.Linear(32, 8)])
    assert len(structure.find_mlp_layers(model)) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [r".*\.self_attn\.q_proj"]}, r"globs, not regular.*mean '\S*q_proj'"),
        ({"layers": ["*.(q|k)_proj"]}, "globs, not regular"),
        ({"layers": "all", "exclude": ".*head"}, "`exclude`.*globs, not regular"),
        ({"layers": ["*.experts"]}, r"experts\.gate_up_proj.* are 3-D parameters"),
        ({"layers": ["*.experts.down_proj"]}, "are 3-D parameters"),
        ({"layers": "mlp"}, "are 3-D parameters"),
    ],
)
def test_a_pattern_that_cannot_work_says_why(options, message):
    with pytest.raises(ValueError, match=message):
        convert(mixture(), **options)


def test_exact_names_are_compared_with_no_other(monkeypatch):
    compared = []
    monkeypatch.setattr(globs, "fnmatchcase", lambda *a: compared.append(a) or fnmatchcase(*a))
    model = nn.ModuleDict({"blocks": nn.ModuleList(models.mlp() for _ in range(20))})
    names = [f"blocks.{index}.0" for index in range(10)]
    decisions = Selection(names, ["blocks.9"]).decide(model)
    assert [decision.name for decision in decisions if decision.target] == names[:9]
    assert not compared


def module(cls="Block", **members):
    made = type(cls, (nn.Module,), {})()
    for name, member in members.items():
        setattr(made, name, nn.Linear(*member) if isinstance(member, tuple) else member)
    return made


def chosen(model, layers):
    return [d.name for d in Selection(layers, None).decide(model) if d.target]


def experts():
    return nn.ModuleList(models.mlp(32, 64) for _ in range(16))


def scorer(*widths):
    return nn.Sequential(nn.Linear(32, widths[0]), nn.ReLU(), nn.Linear(*widths))


ROUTERS = {
    "beside experts": lambda: module(gate=(32, 16), experts=experts()),
    "nested": lambda: module(gate=module(inner=module(wg=(32, 16))), experts=experts()),
    "any name": lambda: module(choose=module(w=(32, 16)), routed_experts=experts()),
    "an MLP": lambda: module(router=scorer(64, 32), experts=experts()),
    "an MLP of any name": lambda: module(pick=scorer(64, 16), experts=experts()),
    "experts of any name": lambda: module(gating_network=scorer(64, 16), mlps=experts()),
    "a count of experts": lambda: module(num_experts=16, w=(32, 16), mlp=models.mlp(32, 64)),
    "experts uncounted": lambda: module(w=(32, 16), experts=module(mlp=models.mlp(32, 64))),
    "by its class": lambda: module(pick=module("TopKRouter", w=(32, 16)), mlps=experts()),
}


@pytest.mark.parametrize("make", ROUTERS.values(), ids=ROUTERS)
def test_a_router_is_spared_wherever_it_sits_unless_it_is_named(make):
    model = module(moe=make(), mix=(32, 32))
    name, router = next(model.moe.named_children())
    routers = {part for part in router.modules() if isinstance(part, nn.Linear)}
    for layers in ("auto", "mlp", "all"):
        decisions = Selection(layers, None).decide(model)
        assert {d.module for d in decisions if d.reason == "router" and d.is_spare} == routers
    convert(model, fp8="all")
    assert {part for part in model.modules() if type(part) is nn.Linear} == routers
    assert len(convert(model, ["all", f"moe.{name}"]).skipped) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: module("MoeExpert", gate=(32, 64), up=(32, 64), down=(64, 32)),
        lambda: module(shared=models.mlp(32, 64), latent=(32, 64), experts=experts()),
        lambda: module(router_block=module(experts=experts())),
        lambda: module(router=nn.Sequential(models.mlp(), models.mlp())),
        lambda: module(num_experts=None, first=(32, 64), last=(64, 32)),
        lambda: module(num_experts=16, gate=(32, 64), up=(32, 64), down=(64, 32)),
        lambda: module(experts=module(), first=(32, 64), last=(64, 32)),
        lambda: module(aggregate=(32, 32), experts=experts()),
    ],
)
def test_what_only_looks_like_a_router_is_converted(make):
    assert not convert(make(), "all").skipped


WIDE = {"first": (32, 64), "last": (64, 32)}
MIXERS = {
    "by its class": lambda: module(mix=module("GatedDeltaNet", **WIDE)),
    "by its name": lambda: module(linear_attn=module(**WIDE)),
    "by its layers": lambda: module(mix=module(wq=(32, 64), wk=(32, 64), wv=(32, 64), wo=(64, 32))),
    "by its convolution": lambda: module(mix=module(**WIDE, conv=nn.Conv1d(64, 64, 4, groups=64))),
    "two bottlenecks": lambda: module(**{key: module(a=(32, 8), b=(8, 32)) for key in "xy"}),
}


@pytest.mark.parametrize("make", MIXERS.values(), ids=MIXERS)
def test_mlp_takes_nothing_else_of_an_mlps_proportions(make):
    assert chosen(module(other=make(), mlp=models.mlp()), "mlp") == ["mlp.0", "mlp.2"]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: module(qkv=(32, 96), proj=(32, 32), fc1=(32, 64), fc2=(64, 32)), "fc1 fc2"),
        (lambda: module("MaskedAttentionDecoderLayer", **WIDE), "first last"),
        (lambda: module(w=(32, 64), v=(32, 64), out=(64, 32)), "w v out"),
        (lambda: module(w1=(32, 64), w2=(64, 32), w3=(32, 64)), "w1 w2 w3"),
        (lambda: module(conv=nn.Conv1d(32, 32, 7, groups=32), **WIDE), "first last"),
    ],
)
def test_an_mlp_is_found_beside_a_mixers_parts(make, names):
    assert chosen(make(), "mlp") == names.split()


def test_mlps_come_in_order_and_once_with_the_innermost_parent():
    split = module(intermediate=module(dense=(16, 40)), output=module(dense=(40, 16)))
    flat = nn.Sequential(*models.mlp(), *models.mlp(), inner := models.mlp())
    assert structure.find_mlps(module(split=split, flat=flat, again=module(inner=inner))) == [
        (split, [split.intermediate.dense, split.output.dense]),
        (flat, [flat[0], flat[2]]),
        (flat, [flat[3], flat[5]]),
        (inner, [inner[0], inner[2]]),
    ]


def test_a_head_is_told_by_its_outputs_and_a_head_of_attention_is_none():
    attention = module(
        "MultiHeadAttention", heads=nn.ModuleList([module(key=(32, 8))]), o_proj=(64, 32)
    )
    blocks = nn.ModuleList([module(sa=attention)])
    model = module(embed=nn.Embedding(99, 32), output=(32, 99), blocks=blocks)
    assert [layer.name for layer in convert(model, "all").skipped] == ["output"]
    with pytest.raises(ValueError, match=r"fc: head.*name it in `layers`"):
        convert(module(conv=nn.Conv2d(3, 32, 3), fc=(32, 10)))
