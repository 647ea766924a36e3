import re
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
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
    assert [it.name for it in decisions if it.is_named] == named


def warnings_of(model, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = convert(model, *args, **options)
    return report, [str(it.message) for it in caught if it.category is Sparse24Warning]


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
        (bare_attention, "no MLP.*attention.*wq, wk, wv"),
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
    assert sum("3-D parameters" in str(it.message) for it in caught) == 1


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
    assert [str(it.message) for it in caught] == expected


def test_input_and_output_projections_are_no_mlp():
    model = nn.Sequential(nn.Linear(4, 16), models.mlp(), nn.Linear(16, 4))
    assert [it.name for it in convert(model).converted] == ["1.0", "1.2"]


@pytest.mark.parametrize(("between", "count"), [([nn.GELU()], 2), ([], 0)])
def test_a_list_is_an_mlp_only_if_it_reads_as_a_chain(between, count):
    model = nn.ModuleList([nn.Linear(8, 32), *between, nn.Linear(32, 8)])
    assert len(structure.find_mlp_layers(model)) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [r".*\.self_attn\..*"]}, r"globs, not regular.*mean '\*\.self_attn\.\*'"),
        ({"layers": [r"^model\.layers\.\d+$"]}, r"globs, not regular.*mean 'model\.layers\.\*'"),
        ({"layers": ["*.(q|k)_proj"]}, r"globs, not regular.*itself\.$"),
        ({"layers": "all", "exclude": ".*head"}, "`exclude`.*globs, not regular"),
        ({"layers": ["*.experts"]}, r"experts\.gate_up_proj.* are 3-D parameters"),
        ({"layers": ["*.experts.down_proj"]}, "are 3-D parameters"),
        ({"layers": "mlp"}, "are 3-D parameters"),
    ],
)
def test_a_pattern_that_cannot_work_says_why(options, message):
    with pytest.raises(ValueError, match=message):
        convert(mixture(), **options)


@given(
    names=st.lists(st.text("ab12._[]", max_size=5), max_size=30, unique=True),
    glob=st.text("ab12._*?[]!", max_size=6),
)
@settings(max_examples=500)
def test_the_index_finds_what_trying_every_name_would(names, glob):
    names = list(dict.fromkeys([*names, *(re.sub(r"[*?]", fill, glob) for fill in ("", "a", "1"))]))
    assert globs.NameIndex(names).matching(glob) == [it for it in names if fnmatchcase(it, glob)]


@pytest.mark.parametrize("form", ["blocks.{}.0", "*.{}.0", "blocks.{}.*", "blocks.{}"])
def test_many_patterns_take_a_few_comparisons_each(form, monkeypatch):
    compared = []
    monkeypatch.setattr(globs, "fnmatchcase", lambda *a: compared.append(a) or fnmatchcase(*a))
    model = nn.ModuleDict({"blocks": nn.ModuleList(models.mlp() for _ in range(200))})
    patterns = [form.format(index) for index in range(10, 200)]
    decisions = Selection(patterns, patterns[90:]).decide(model)
    assert {it.name.split(".")[1] for it in decisions if it.target} == set(map(str, range(10, 100)))
    assert len(compared) <= 4 * (190 + 100)
