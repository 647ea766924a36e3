"""Stacked experts that are packed for inference."""

import copy
import io
import warnings

import peft
import pytest
import torch
import transformers

from lightning_sp24 import (
    Sparse24Warning,
    convert,
    load_packed,
    pack_for_inference,
    prune,
    restore,
    save_packed,
)
from tests import oracle
from tests.mixtures import experts_of, families, pruned_by_magnitude, stacks, wide_mixture

pytestmark = pytest.mark.filterwarnings("ignore:Packed layers give the same results")
layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))


def with_packed_copy(family="mixtral", device="cpu"):
    model = pruned_by_magnitude(wide_mixture(family).to(device, torch.bfloat16))
    report = pack_for_inference(packed := copy.deepcopy(model))
    assert set(report.packed) == set(stacks(model))
    assert report.packed_bytes == 0.5625 * report.dense_bytes
    return model, packed


def assert_same_function(found, wanted):
    """The experts are all that differs, and nothing is routed after them."""
    found, wanted = (network(IDS.to(network.device)).logits.float() for network in (found, wanted))
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@families
def test_it_computes_the_same_from_less_memory(family, device):
    model, packed = with_packed_copy(family, device)
    assert not stacks(packed)
    with torch.inference_mode():
        assert_same_function(packed, model)
        assert packed.generate(IDS.to(device), min_new_tokens=3, max_new_tokens=3).shape == (2, 12)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_few_tokens_with_a_choice_of_no_expert(family, compiles, device):
    model = wide_mixture(family, num_experts=12, num_local_experts=12).to(device, torch.bfloat16)
    pack_for_inference(packed := copy.deepcopy(pruned_by_magnitude(model)))
    if compiles:
        torch.compiler.reset()
        experts_of(packed).compile(backend="aot_eager", fullgraph=True)
    chosen = torch.tensor([[11, 0], [12, 5], [5, 11]], device=device)
    x, scores = (torch.randn(3, size, device=device, dtype=torch.bfloat16) for size in (128, 2))
    with torch.no_grad():
        found = experts_of(packed)(x, chosen, scores)
        wanted = experts_of(model)(x, chosen % 12, scores * (chosen < 12))
    assert ((found - wanted).norm(dim=1) < 0.02 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 9])
def test_tokens_of_another_width_are_refused(tokens, fp8, device):
    model = pruned_by_magnitude(wide_mixture("mixtral").to(device, torch.bfloat16))
    with warnings.catch_warnings(action="ignore"):  # that 192 inputs are padded in FP8
        pack_for_inference(model, fp8=fp8)
    x = torch.ones(tokens, 256, device=device, dtype=torch.bfloat16)
    with torch.no_grad(), pytest.raises(RuntimeError, match="128 input features"):
        experts_of(model)(x, x[:, :2].long(), x[:, :2])


@layouts
def test_gradients_pass_through_the_frozen_stacks(family, device):
    found, wanted = (
        torch.autograd.grad(
            network(ids := IDS.to(device), labels=ids).loss, network.model.embed_tokens.weight
        )
        for network in with_packed_copy(family, device)
    )
    assert (found[0] - wanted[0]).norm() < 0.05 * wanted[0].norm()


@layouts
def test_it_compiles_whole(family, device):
    model, packed = with_packed_copy(family, device)
    torch.compiler.reset()
    experts_of(packed).compile(backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_same_function(packed, model)


@layouts
def test_saving_loading_copying_and_restoring(family, tmp_path):
    model, packed = with_packed_copy(family)
    oracle.assert_same(packed.state_dict(), model.state_dict())
    assert list(experts_of(packed).state_dict({}, "a.")) == list(
        experts_of(model).state_dict({}, "a.")
    )
    packed.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    oracle.assert_same(plain.state_dict(), model.state_dict())

    other = pruned_by_magnitude(wide_mixture(family).bfloat16())
    packed.load_state_dict(other.state_dict())
    torch.save(packed, file := io.BytesIO())
    file.seek(0)
    for network in (copy.deepcopy(packed), torch.load(file, weights_only=False), packed):
        assert_same_function(network, other)
        assert restore(network) == 2
        assert list(map(type, network.modules())) == list(map(type, other.modules()))
        oracle.assert_same(list(network.parameters()), list(other.parameters()))


def test_weights_that_are_not_24_are_not_loaded():
    with pytest.raises(RuntimeError, match=r"gate_up_proj.* is not 2:4"):
        with_packed_copy()[1].load_state_dict(wide_mixture("mixtral").state_dict())


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]], ids=str)
def test_adapters_pass_them_over(targets):
    model, packed = with_packed_copy("gpt_oss")
    adapted = peft.get_peft_model(packed, peft.LoraConfig(target_modules=targets))
    assert_same_function(adapted, model)
    assert restore(packed) == 2
    assert_same_function(adapted, model)


@pytest.mark.parametrize("use", [convert, lambda model: prune(model, [IDS])])
def test_auto_does_not_turn_to_attention_in_their_place(use):
    with pytest.raises(ValueError, match=r"packed for inference.*restore\(model\)"):
        use(with_packed_copy()[1])


def test_a_module_of_experts_alone_is_saved_and_loaded(tmp_path):
    model, packed = with_packed_copy()
    save_packed(experts_of(packed), tmp_path / "file")
    loaded = load_packed(experts_of(wide_mixture("mixtral")), tmp_path / "file")
    oracle.assert_same(loaded.state_dict(), experts_of(model).state_dict())


def test_casts():
    model, packed = with_packed_copy()
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="packed in"):
        packed(IDS)
    assert_same_function(packed.half(), model.half())
    with pytest.warns(Sparse24Warning, match="dense again"):
        packed.float()
    oracle.assert_same(list(packed.parameters()), list(model.float().parameters()))


@layouts
def test_a_file_loads_packed_and_is_saved_again_alike(family, tmp_path):
    model, packed = with_packed_copy(family)
    for network, name in ((model, "plain"), (packed, "packed")):
        save_packed(network, tmp_path / name)
        with torch.device("meta"):
            blank = transformers.AutoModelForCausalLM.from_config(model.config)
        loaded = load_packed(blank, tmp_path / name)
        assert not stacks(loaded)
        oracle.assert_same(loaded.state_dict(), model.state_dict())
        assert loaded(IDS).logits.equal(packed(IDS).logits)


def test_converted_stacks_are_packed_with_the_weights_that_they_keep():
    convert(model := wide_mixture("mixtral").bfloat16())
    before = model(IDS).logits
    assert len(pack_for_inference(model).packed) == 2
    assert model(IDS).logits.equal(before)


def test_the_stacks_of_a_module_are_packed_together_or_not_at_all():
    model = pruned_by_magnitude(wide_mixture("mixtral").bfloat16())
    with pytest.raises(ValueError, match=r"gate_up_proj \(the other stack"):
        pack_for_inference(model, exclude="*.down_proj")
    experts_of(model).down_proj.data = experts_of(model).down_proj.half()
    with pytest.raises(ValueError, match="differ in their dtypes"):
        pack_for_inference(model)
