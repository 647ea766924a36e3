"""Values are rotated, but only where the dense model stays the same."""

import copy

import pytest
import torch
from torch import nn

from lightning_sp24 import prune
from lightning_sp24.pruning.oneshot import basis
from lightning_sp24.pruning.solve import basis_solver, layer_solver
from lightning_sp24.pruning.solve.pruner import Pruner
from lightning_sp24.pruning.solve.statistics import Statistics
from tests import models
from tests.pruning.test_oneshot import quick, token_batches
from tests.pruning.test_replay import family

pytestmark = pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")


def one_block(kind, **extra):
    return family(kind, num_hidden_layers=1, pad_token_id=0, **extra)


def llama(change=None, **extra):
    model = models.llama(num_hidden_layers=1, attention_bias=True, mlp_bias=True, **extra)
    if change:
        change(model.model.layers[0])
    return model


def after_values(function):
    def change(block):
        block.self_attn.v_proj.register_forward_hook(lambda _, __, values: function(values))

    return llama(change)


def with_adapters_off():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(llama(), config)).disable_adapter_layers()
    return model


def share_bias(block):
    block.self_attn.k_proj.bias = block.self_attn.v_proj.bias


CASES = {
    "grouped queries": (llama, "v_proj o_proj"),
    "fused": (models.gpt2, "c_attn c_proj"),
    "fused by head": (lambda: one_block("gpt_neox"), "query_key_value dense"),
    "fused and grouped": (lambda: one_block("phi3", num_key_value_heads=1), "qkv_proj o_proj"),
    "bert": (lambda: one_block("bert"), "value dense"),
    "a clamp that the batch never meets": (lambda: one_block("olmo", clip_qkv=8.0), ""),
    "a norm": (lambda: after_values(lambda it: it / it.norm(dim=-1, keepdim=True)), ""),
    "a gate": (lambda: after_values(lambda it: it * torch.linspace(1, 2, 16).to(it)), ""),
    "a shared bias": (lambda: llama(share_bias), ""),
    "adapters": (with_adapters_off, ""),
}


@pytest.fixture
def _no_pruning(monkeypatch):
    """`prune` then only changes bases."""
    monkeypatch.setattr(Pruner, "prune", lambda self, names, _: self.pruned.extend(names))
    monkeypatch.setattr(layer_solver, "regress", lambda *_: None)


def changed_layers(model, **options):
    """Also asserts that the model computes what it did."""
    for parameter in model.eval().parameters():
        nn.init.normal_(parameter, float(parameter.dim() == 1), 0.15)
    dense, (*batches, unseen) = copy.deepcopy(model), token_batches(3, 2)
    prune(model, batches, **{"layers": "all"} | options)
    pairs = zip(model.named_parameters(), dense.parameters(), strict=True)
    names = {name.split(".")[-2] for (name, found), old in pairs if not found.equal(old)}
    tolerance = max(torch.finfo(model.dtype).eps, 1e-5)
    found, wanted = (it.float()(unseen)[0] for it in (model, dense))
    assert found.dist(wanted) < tolerance * wanted.norm()
    return names


@quick
@pytest.mark.usefixtures("_no_pruning")
@pytest.mark.parametrize("case", CASES)
def test_bases_change_only_where_the_dense_model_stays_the_same(case, device):
    make, expected = CASES[case]
    assert changed_layers(make(), device=device) == set(expected.split())


@quick
@pytest.mark.usefixtures("_no_pruning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_hide_neither_a_link_nor_a_slight_gate(dtype, device):
    assert "v_proj" in changed_layers(llama().to(dtype), device=device)
    gated = after_values(lambda it: it * torch.linspace(1, 1.02, 16).to(it))
    assert "v_proj" not in changed_layers(gated.to(dtype), device=device)


@quick
@pytest.mark.usefixtures("_no_pruning")
def test_a_layer_that_is_not_pruned_keeps_its_partners_in_their_basis(monkeypatch):
    assert not changed_layers(llama(), exclude="*.o_proj")

    def all_but_o_proj(self, names, _):
        self.pruned += [name for name in names if "o_proj" not in name]

    monkeypatch.setattr(Pruner, "prune", all_but_o_proj)
    assert not changed_layers(llama())


@quick
@pytest.mark.usefixtures("_no_pruning")
def test_the_gram_matrices_of_output_gradients_follow_the_basis(monkeypatch, request):
    monkeypatch.setattr("lightning_sp24.pruning.solve.statistics._WIDEST_FOR_OUTPUTS", 16)
    model, batches, seen = llama().eval(), token_batches(2, 2), []
    monkeypatch.setattr(Statistics, "forget", lambda self, _: seen.append(self.grams))
    prune(model, batches, layers="all")
    followed = seen[-1]
    request.getfixturevalue("same_basis")
    prune(model, batches, layers="all")
    for name, measured in seen[-1].items():
        assert followed[name].dist(measured) < 1e-4 * measured.norm(), name


def test_a_head_that_lies_in_two_blocks_of_a_gram_matrix_is_followed():
    gram, rotation = torch.randn(2, 6, 6), torch.linalg.qr(torch.randn(3, 4, 4)).Q
    whole = torch.block_diag(*rotation) @ torch.block_diag(*gram) @ torch.block_diag(*rotation).T
    found = basis._gram_in_basis(gram, torch.arange(12).view(1, 3, 4), rotation)
    torch.testing.assert_close(found, torch.stack((whole[:6, :6], whole[6:, 6:])))


def dropped(matrix):
    return matrix.square().reshape(-1, 4).sort().values[:, :2].sum()


def test_rotations_move_weight_into_the_kept_entries(device):
    writer, reader = torch.randn(2, 3, 16, 32, device=device)
    writer[0] = reader[0] = 0
    rotations = basis_solver.rotations(writer, reader)
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(16).to(writer).expand(3, 16, 16))
    assert dropped(rotations @ writer) < 0.8 * dropped(writer)
    assert dropped((rotations @ reader).mT) < 0.8 * dropped(reader.mT)


def test_pruning_loses_less_in_the_new_basis(request):
    dense = llama(initializer_range=0.1).eval()
    *batches, unseen = token_batches(4, 32)

    def error():
        prune(model := copy.deepcopy(dense), batches, layers=["*.v_proj", "*.o_proj"])
        return (model(unseen).logits - dense(unseen).logits).square().sum()

    rebased = error()
    request.getfixturevalue("same_basis")
    assert rebased < 0.95 * error()


@quick
@pytest.mark.filterwarnings("ignore:Recovery has made")
def test_recovery_takes_the_changed_biases_along():
    bias = (model := llama()).model.layers[0].self_attn.v_proj.bias
    bias.data.copy_(old := torch.arange(16.0))
    prune(model, token_batches(3, 2), layers="all", recover_tokens=64)
    assert bias.norm().item() == pytest.approx(old.norm().item(), rel=0.01)
    assert bias.dist(old) > 0.1
