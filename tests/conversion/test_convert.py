import copy

import pytest
import torch
from torch import nn

from lightning_sp24 import Sparse24Linear, Sparse24Warning, convert, restore, set_sparsity
from tests import models, oracle

TOKENS = torch.arange(12).view(2, 6)


def names(report):
    return [layer.name for layer in report.converted]


def reasons(report):
    return {layer.name: layer.reason for layer in report.skipped}


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_auto_gives_the_model_with_masked_mlps(make):
    model = make().eval()
    expected = copy.deepcopy(model)
    for weight in models.mlp_weights(expected).values():
        weight.data *= oracle.optimal_mask(weight)

    assert names(convert(model)) == list(models.mlp_weights(expected))
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    restore(model)
    assert list(map(type, model.modules())) == list(map(type, expected.modules()))
    oracle.assert_same(model.state_dict(), expected.state_dict())


def test_conv1d_groups_run_along_its_input_axis():
    model = models.gpt2()
    convert(model, "all", pattern="rowwise")
    restore(model)
    square = model.transformer.h[0].attn.c_proj.weight
    assert oracle.rows_are_24(square.t())
    assert not oracle.rows_are_24(square)
    assert not oracle.rows_are_24(model.lm_head.weight)


def test_conversion_keeps_everything_else():
    model, seen = models.mlp().eval(), []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    parameters, keys, rng = (
        list(model.parameters()),
        list(model.state_dict()),
        torch.get_rng_state(),
    )
    convert(model)
    model(torch.zeros(1, 16))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert not list(model.buffers())
    assert not model[0].training
    assert seen == [True]
    assert torch.equal(rng, torch.get_rng_state())


def test_switching_off_and_restoring_unmasked_give_the_dense_model():
    model, x = models.mlp(), torch.randn(3, 16)
    dense = model(x)
    convert(model)
    assert set_sparsity(model, False) == 2
    assert torch.equal(model(x), dense)
    set_sparsity(model, True)
    assert not torch.equal(model(x), dense)
    assert restore(model, masked=False) == 2
    assert torch.equal(model(x), dense)


@pytest.mark.parametrize(
    ("layers", "exclude", "count"),
    [
        ("mlp", None, 6),
        ("all", None, 14),
        ("all", ["*.self_attn", "*.0.*"], 3),
        ("*.q_proj", None, 2),
        (["lm_head", "*.layers.1.mlp"], "*.up_proj", 3),
        (lambda name, layer: layer.out_features == 16, None, 4),
        ({"mlp": "weight", "*.o_proj": "weight"}, None, 8),
    ],
)
def test_ways_to_select(layers, exclude, count):
    model = models.llama()
    assert len(convert(model, layers, exclude=exclude).converted) == count
    assert sum(isinstance(module, Sparse24Linear) for module in model.modules()) == count


def test_without_an_mlp_auto_takes_all_but_the_head():
    model = nn.Sequential(nn.Linear(784, 256), nn.Linear(256, 256), nn.Linear(256, 10))
    assert reasons(convert(model)) == {"2": "head"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["*.mlp.*", "model.layers.0.mpl.up_proj"]}, "model.layers.0.mlp.up_proj"),
        ({"layers": "atuo"}, "Did you mean 'auto'"),
        ({"exclude": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"exclude": ["*.mlp"]}, "leaves no layer.*excluded"),
        ({"layers": []}, "is empty"),
        ({"layers": nn.Linear}, "takes no class"),
        ({"layers": lambda name, layer: "activation"}, "pass a mapping"),
        ({"layers": [3]}, "glob patterns"),
        ({"layers": {"mlp": "weights"}}, "Did you mean 'weight'"),
        ({"pattern": "row"}, "'rowwise'"),
        ({"gradient": "full"}, "'ste'"),
        ({"backend": "triton"}, "'native'"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = models.llama()
    with pytest.raises((ValueError, TypeError), match=message):
        convert(model, **options)
    assert set_sparsity(model, True) == 0


def test_layers_that_must_not_be_touched_are_skipped_by_name():
    class Quantised(nn.Linear):
        def forward(self, x):
            return super().forward(x).round()

    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("plain", "normed", "hooked", "tied")})
    model["quantised"] = Quantised(8, 8)
    model["attention"] = nn.MultiheadAttention(8, 2)
    model["embedding"] = nn.Embedding(8, 8)
    model["embedding"].weight = model["tied"].weight
    model["hooked"].forward = torch.neg
    nn.utils.parametrizations.weight_norm(model["normed"])
    assert reasons(convert(model, "*")) == {
        "normed": "ParametrizedLinear has its own behaviour",
        "hooked": "another tool has replaced its forward",
        "tied": "tied weight",
        "quantised": "Quantised has its own behaviour",
        "attention.out_proj": "MultiheadAttention never calls it",
    }


def test_a_module_used_at_two_places():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, nn.Tanh(), shared)
    report = convert(model, "2")
    model(torch.zeros(1, 8))
    assert [layer.calls for layer in report] == [2]


@pytest.mark.parametrize("padding", [None, torch.tensor([[False] * 5, [False] * 3 + [True] * 2])])
def test_transformer_encoder_is_sparse_in_evaluation_too(padding):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 48, 0.0, batch_first=True), 2)
    x = torch.randn(2, 5, 16)
    convert(model)
    trained = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        evaluated = model.eval()(x, src_key_padding_mask=padding)
    torch.testing.assert_close(evaluated[:, :3], trained[:, :3])
    restore(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_restore_leaves_a_bypassed_layer_dense():
    model = models.mlp()
    convert(model)
    model[0](torch.zeros(1, 16))
    with pytest.warns(Sparse24Warning, match="never called.*: 2"):
        restore(model)
    assert [oracle.rows_are_24(layer.weight) for layer in model[::2]] == [True, False]


def test_the_report_groups_layers_and_stays_current():
    model = models.llama()
    report = convert(model)
    model(TOKENS)
    rows = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "model.layers.*.mlp.up_proj 2 32 -> 80 selected: weight reference 2" in rows
    assert "lm_head 1 32 -> 64 skipped: head - -" in rows
    assert report.coverage == 6 * 32 * 80 / model.num_parameters()


def test_a_users_subclass_keeps_its_forward():
    class Doubled(Sparse24Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(Doubled(8, 8)), torch.randn(3, 8)
    expected = model(x)
    for change in (convert, restore):
        change(model)
        assert torch.equal(model(x), expected)
    assert oracle.is_24_both_ways(model[0].weight)


def test_layers_placed_by_hand_are_sparse_in_a_fused_evaluation_too():
    block, x = nn.TransformerEncoderLayer(16, 2, 48, 0.0, batch_first=True), torch.randn(2, 5, 16)
    block.linear1 = Sparse24Linear.from_dense(block.linear1)
    trained = block(x)
    with torch.no_grad():
        torch.testing.assert_close(block.eval()(x), trained)


def test_a_rowwise_checkpoint_is_not_made_transposable():
    model = models.mlp()
    convert(model, pattern="rowwise")
    restore(model)
    wanted = model(x := torch.randn(4, model[0].in_features))
    with pytest.warns(Sparse24Warning, match=r"0, 2\. Pass pattern='rowwise'"):
        convert(model)
    torch.testing.assert_close(model(x), wanted)
