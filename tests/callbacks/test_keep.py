"""Training weights that are already 2:4, directly or under LoRA adapters."""

import copy

import pytest
import torch

from lightning_sp24 import Phase, Sparse24Warning, convert, merge_lora, restore
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import HuggingFaceRun, logits, small_llama

OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, 1e-2, weight_decay=0.1),
    # Its update is not zero where the gradient is.
    "muon": lambda p: torch.optim.Muon([weight for weight in p if weight.dim() == 2], 1e-2),
}


def projections(model):
    return {name: p for name, p in model.named_parameters() if "_proj." in name and p.dim() == 2}


def pruned_llama(pattern="rowwise", only="_proj"):
    model = small_llama()
    for name, weight in projections(model).items():
        if only in name:
            weight.data *= oracle.mask_for(weight, pattern)
            weight.data[0, :6] = 0  # groups that keep one entry or none
    return model


def zeros(model):
    return {name: weight.cpu() == 0 for name, weight in projections(model).items()}


@pytest.mark.parametrize(("pattern", "optimizer"), [("rowwise", "adamw"), ("transposable", "muon")])
def test_a_24_checkpoint_is_detected_and_keeps_its_zeros(
    make_run, device, pattern, optimizer, tmp_path, capsys
):
    model, outputs = pruned_llama(pattern), []
    start = copy.deepcopy(model)
    model.lm_head.register_forward_hook(lambda *call: outputs.append(call[2].detach().cpu()))
    run = make_run(model, tmp_path, 4, device, optimizer=OPTIMIZERS[optimizer]).fit()

    tolerance = 0 if device == "cpu" else 0.02
    torch.testing.assert_close(outputs[0].float(), logits(start), rtol=0, atol=tolerance)
    oracle.assert_same(zeros(model), zeros(start))  # in attention too, which "auto" would skip
    oracle.assert_same(zeros(run.load_plainly(run.checkpoint(3))), zeros(start))
    assert not any(w.cpu().equal(projections(start)[n]) for n, w in projections(model).items())
    rowwise = 7 if pattern == "rowwise" else 0
    assert f"7 layers are already 2:4 ({rowwise} of them along rows" in capsys.readouterr().out

    resumed = make_run(small_llama(), tmp_path / "b", 4, device, optimizer=OPTIMIZERS[optimizer])
    resumed.fit(run.checkpoint(2))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(model))


def test_keep_equals_dense_training_with_masked_gradients(make_run, tmp_path):
    model, expected = pruned_llama(), pruned_llama()
    for weight in projections(expected).values():
        weight.register_hook(lambda grad, kept=weight != 0: grad * kept)
    make_run(model, tmp_path, 4, recipe="keep").fit()
    make_run(expected, tmp_path / "dense", 4, dense=True).fit()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_only_the_layers_that_are_24_are_kept(make_run, tmp_path):
    model = pruned_llama(only="up_proj")
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data.zero_()  # an initialisation, not a mask
    before = mlp.up_proj.weight == 0
    run = make_run(model, tmp_path, 4).fit()
    assert torch.equal(mlp.up_proj.weight == 0, before)
    assert oracle.is_24_both_ways(mlp.gate_proj.weight)
    assert mlp.down_proj.weight.count_nonzero() == mlp.down_proj.weight.numel() // 2
    assert len(run.callback.report().converted) == 3


def test_conv1d_is_read_along_its_inputs(make_run, tmp_path):
    model = models.gpt2()
    for weight in models.mlp_weights(model).values():
        weight.data *= oracle.rowwise_mask(weight)
    before = {name: weight == 0 for name, weight in models.mlp_weights(model).items()}
    make_run(model, tmp_path, 2, recipe="keep").fit()
    oracle.assert_same({n: w == 0 for n, w in models.mlp_weights(model).items()}, before)


@pytest.mark.parametrize(
    ("only", "options", "message"),
    [
        ("up_proj", {"recipe": "keep"}, r"are not: \S*gate_proj, \S*down_proj\."),
        ("mlp", {"pattern": "transposable"}, "along rows only.*gate_proj"),
        ("mlp", {"recipe": "keep", "schedule": [Phase(1)]}, "cannot have a dense phase"),
    ],
)
def test_keep_refuses_what_would_lose_weights(make_run, only, options, message, tmp_path):
    model = pruned_llama(only=only)
    with pytest.raises(ValueError, match=message):
        make_run(model, tmp_path, 2, **options).fit()
    oracle.assert_same(model.state_dict(), pruned_llama(only=only).state_dict())


def test_an_explicit_recipe_overrides_the_detection(make_run, tmp_path):
    run = make_run(pruned_llama("transposable"), tmp_path, 5, recipe="speedup").fit()
    assert all(weight.all() for weight in models.mlp_weights(run.model).values())


def test_a_schedule_that_would_cut_into_a_rowwise_mask_warns(make_run, tmp_path):
    with pytest.warns(Sparse24Warning, match=r"drops about a fifth.*up_proj\. Pass recipe='keep'"):
        make_run(pruned_llama(only="up_proj"), tmp_path, 1, schedule=[Phase(0)]).fit()


# ---- LoRA ----


def with_lora(base, **options):
    peft = pytest.importorskip("peft")
    options = {"r": 4, "target_modules": ["q_proj", "up_proj", "down_proj"]} | options
    return peft.get_peft_model(base, peft.LoraConfig(**options))


def test_lora_trains_only_the_adapters(make_run, device, tmp_path):
    model = with_lora(pruned_llama("transposable"))
    expected = copy.deepcopy(model)

    def check_gradients(step):
        assert all(p.grad is None for name, p in model.named_parameters() if "lora_" not in name)

    run = make_run(model, tmp_path, 4, device, check_gradients, save_every=3).fit()
    assert len(run.callback.report().converted) == 7
    assert all(p.all() for name, p in model.named_parameters() if "lora_" in name)
    make_run(expected, tmp_path / "dense", 4, device, dense=True).fit()
    tolerance = 1e-5 if device == "cpu" else 0.05
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("make_base", [pruned_llama, small_llama])
def test_lora_resumes_exactly(make_run, make_base, tmp_path, recwarn):
    whole = make_run(with_lora(make_base()), tmp_path, 4).fit()
    resumed = make_run(with_lora(make_base()), tmp_path / "b", 4).fit(whole.checkpoint(2))
    oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())
    loses_the_mask = make_run is HuggingFaceRun and make_base is small_llama
    assert any("adapters only" in str(it.message) for it in recwarn) == loses_the_mask
    if make_run is HuggingFaceRun:
        entries = whole.state(whole.checkpoint(2))["layers"].values()
        assert not any(torch.is_tensor(value) for entry in entries for value in entry.values())


def test_dora_needs_a_base_that_is_24(tmp_path):
    with pytest.raises(RuntimeError, match="does not support DoRA"):
        HuggingFaceRun(with_lora(small_llama(), use_dora=True), tmp_path, 2).fit()
    sparse, dense = (
        HuggingFaceRun(with_lora(pruned_llama(), use_dora=True), tmp_path, 2, dense=flag).fit()
        for flag in (False, True)
    )
    torch.testing.assert_close(logits(sparse.model), logits(dense.model))


def test_peft_merge_after_a_run_keeps_the_outputs_and_was_announced(tmp_path, capsys):
    model = HuggingFaceRun(with_lora(pruned_llama()), tmp_path, 3).fit().model
    before = logits(model)
    torch.testing.assert_close(logits(model.merge_and_unload()), before)
    assert "PEFT's own merge gives weights that are not 2:4" in capsys.readouterr().out


@pytest.mark.parametrize("converted", [False, True])
def test_merge_lora_keeps_the_zeros_and_says_what_it_dropped(device, converted):
    base = small_llama() if converted else pruned_llama(only="mlp")
    expected = {name: weight.detach().clone() for name, weight in projections(base).items()}
    model = with_lora(base, init_lora_weights=False, lora_alpha=8)
    dropped = whole = 0
    for name, weight in expected.items():
        layer = base.get_submodule(name.removesuffix(".weight"))
        if converted and "mlp" in name:
            weight *= oracle.optimal_mask(weight)
        if hasattr(layer, "lora_A"):
            update = 2 * (layer.lora_B.default.weight @ layer.lora_A.default.weight).detach()
            if "mlp" in name:
                dropped += update[weight == 0].square().sum().item()
                whole += update.square().sum().item()
            weight += update * (weight != 0)
    model.to(device)
    if converted:
        convert(model)

    with pytest.warns(Sparse24Warning, match=f"2 layers 2:4 dropped {dropped / whole:.1%}"):
        merged = merge_lora(model)
    torch.testing.assert_close(projections(merged.model.cpu()), expected)
    assert merged.dropped == pytest.approx(dropped / whole, rel=1e-4)
    assert [name.rpartition(".")[2] for name in merged.dropped_by_layer] == ["up_proj", "down_proj"]
    assert list(map(type, merged.model.modules())) == list(map(type, small_llama().modules()))


def test_merge_lora_refuses_before_changing_anything():
    with pytest.raises(TypeError, match="takes a PeftModel"):
        merge_lora(pruned_llama())
    dense = with_lora(small_llama(), init_lora_weights=False)
    before = runs.weights(dense)
    with pytest.raises(ValueError, match="No layer under an adapter is 2:4"):
        merge_lora(dense)
    oracle.assert_same(runs.weights(dense), before)
    dense.merge_adapter()
    with pytest.raises(ValueError, match="merged already"):
        merge_lora(dense)


@pytest.mark.parametrize("convert_first", [True, False])
def test_pefts_own_merge_is_refused_until_the_layers_are_restored(convert_first):
    base = small_llama()
    if convert_first:
        convert(base)
    model = with_lora(base, init_lora_weights=False)
    if not convert_first:
        convert(model)
    before = logits(model)
    with pytest.raises(RuntimeError, match="merge_lora"):
        model.base_model.model.model.layers[0].mlp.up_proj.merge()
    with pytest.raises(RuntimeError, match="merge_lora"):
        copy.deepcopy(model).merge_and_unload()
    restore(model)
    assert not any("merge" in vars(module) for module in model.modules())
    torch.testing.assert_close(logits(model.merge_and_unload()), before)
