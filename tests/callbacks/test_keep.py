"""Training weights that are already 2:4, directly or under LoRA adapters."""

import copy

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import Phase, Sparse24Session, Sparse24Warning, convert, merge_lora, restore
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import HuggingFaceRun, logits, small_llama

EXACT = {"recipe": "keep", "schedule": [Phase(0, "dense", mask_interval=None)]}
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
    resumed.model.lm_head.register_forward_hook(lambda *_: None)  # so its gradient is exact too
    resumed.fit(run.checkpoint(2))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(model))


def test_keep_equals_dense_training_with_masked_gradients(make_run, tmp_path):
    model, expected = pruned_llama(), pruned_llama()
    for weight in projections(expected).values():
        weight.register_hook(lambda grad, kept=weight != 0: grad * kept)
    make_run(model, tmp_path, 4, **EXACT).fit()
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


def session_for(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Sparse24Session(model, optimizer, total_steps=4, **options), optimizer


def train(model, optimizer):
    model(**runs.probe()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


NEW = {
    "zeros": nn.init.zeros_,
    "identity": nn.init.eye_,
    "a random diagonal": lambda weight: weight.data.mul_(torch.eye(*weight.shape)),
    "identities": lambda weight: weight.data.copy_(torch.eye(32).repeat(1, 9)[:, : len(weight.T)]),
}


@pytest.mark.parametrize("initialise", NEW.values(), ids=NEW)
def test_a_new_layer_is_never_frozen(initialise):
    model = pruned_llama()
    initialise(weight := model.model.layers[0].mlp.down_proj.weight)
    with pytest.raises(ValueError, match=r"from learning: \S*down_proj\. `exclude`"):
        session_for(model, recipe="keep")[0].start()
    start = weight.detach().clone()
    for options in ({"recipe": "keep", "exclude": "*.down_proj"}, {}):
        weight.data.copy_(start)
        session, optimizer = session_for(model, **options)
        with session:
            for _ in range(4):
                train(model, optimizer)
        assert weight.count_nonzero() >= weight.numel() // 2


def test_a_layer_that_is_pruned_further_is_kept():
    model = pruned_llama()
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data *= torch.rand_like(weight) < 0.25
    before, (session, optimizer) = zeros(model), session_for(model, recipe="keep")
    with session:
        train(model, optimizer)
    oracle.assert_same(zeros(model), before)


def pruned_mixture():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8, "num_dense_layers": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_experts": 4}
    config = transformers.AfmoeConfig(**sizes, vocab_size=64, num_experts_per_tok=2)
    mlp = (model := transformers.AfmoeForCausalLM(config)).model.layers[0].mlp
    for weight in mlp.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight).data.view(-1, 4)[:, 2:] = 0
    return model, mlp


@pytest.mark.parametrize("recipe", ["keep", None])
def test_a_new_expert_is_never_frozen(recipe):
    model, mlp = pruned_mixture()
    mlp.experts.down_proj.data[2] = 0
    with pytest.raises(ValueError, match=r"from learning: \S*experts\.down_proj\."):
        session_for(model, recipe=recipe)[0].start()


def test_a_24_router_keeps_its_zeros_and_is_not_rounded():
    model, mlp = pruned_mixture()
    before = mlp.router.gate.weight == 0
    with pytest.raises(ValueError, match=r"fill in their zeros: \S*router\.gate\.weight\."):
        session_for(model, fp8=True)[0].start()
    session, optimizer = session_for(model, layers="all", exclude="*.self_attn")
    with session:
        train(model, optimizer)
    assert torch.equal(mlp.router.gate.weight == 0, before)


def test_a_24_matrix_that_cannot_be_kept_fills_in_only_if_excluded():
    model = pruned_llama()
    table = model.model.embed_tokens.weight
    table.data *= oracle.rowwise_mask(table)
    with pytest.raises(ValueError, match=r"fill in their zeros: model\.embed_tokens\.weight\."):
        session_for(model)[0].start()
    session, optimizer = session_for(model, exclude="*.embed_tokens")
    with session:
        train(model, optimizer)
    assert not oracle.rows_are_24(table)


def test_24_layers_that_the_user_does_not_select_are_named():
    session, _ = session_for(pruned_llama(), layers="mlp")
    with pytest.warns(Sparse24Warning, match=r"fill in their zeros: \S*q_proj"), session:
        assert len(session.report().converted) == 3


def test_a_run_that_began_with_a_frozen_layer_of_zeros_resumes(monkeypatch):
    model = pruned_llama()
    nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    session, optimizer = session_for(model, recipe="keep")
    with monkeypatch.context() as older:
        older.setattr("lightning_sp24.training.keep._is_new", lambda *_: False)
        with session:
            train(model, optimizer)
            states = copy.deepcopy([part.state_dict() for part in (model, session)])
            train(model, optimizer)
    session, optimizer = session_for(resumed := small_llama(), recipe="keep")
    for part, state in zip((resumed, session), states, strict=True):
        part.load_state_dict(state)
    with session:
        train(resumed, optimizer)
    oracle.assert_same(resumed.state_dict(), model.state_dict())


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
    recipe = "sparse" if make_base is small_llama else None
    whole = make_run(with_lora(make_base()), tmp_path, 4, recipe=recipe).fit()
    resumed = make_run(with_lora(make_base()), tmp_path / "b", 4).fit(whole.checkpoint(2))
    oracle.assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert not any("adapters only" in str(warning.message) for warning in recwarn)
    if make_run is HuggingFaceRun:
        entries = whole.state(whole.checkpoint(2))["layers"].values()
        assert not any(torch.is_tensor(value) for entry in entries for value in entry.values())


def test_dora_needs_a_base_that_is_24(tmp_path):
    with pytest.raises(RuntimeError, match="does not support DoRA"):
        HuggingFaceRun(with_lora(small_llama(), use_dora=True), tmp_path, 2, recipe="prune").fit()
    sparse, dense = (
        HuggingFaceRun(with_lora(pruned_llama(), use_dora=True), tmp_path, 2, **options).fit()
        for options in (EXACT, {"dense": True})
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
