"""`prune`: its result, its report and its refusals."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks import baselines
from lightning_sp24 import Sparse24Warning, convert, prune
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.pruning.solve import mlp_solver
from tests import models, oracle

quick = pytest.mark.usefixtures("quick_solvers")


def token_batches(count=3, sequences=12):
    return list(torch.randint(models.VOCABULARY, (count, sequences, 16)))


def matrix(model, name):
    layer = model.get_submodule(name)
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def everything(model):
    """What pruning must leave as it is, besides values."""
    modules = [
        (type(it), it.training, sorted(vars(it)), len(it._forward_pre_hooks))
        for it in model.modules()
    ]
    parameters = [(id(it), it.requires_grad, it.grad, it.device) for it in model.parameters()]
    return modules, parameters, model.config.to_dict(), torch.get_rng_state().tolist()


def test_it_keeps_the_outputs_better_than_the_published_methods(device):
    dense = models.llama(num_hidden_layers=1, initializer_range=0.1).to(device).eval()
    dense.model.layers[0].post_attention_layernorm.weight.data *= torch.randn(32).exp().to(device)
    *batches, unseen = (it.to(device) for it in token_batches(5, 32))

    def divergence(method):
        model = copy.deepcopy(dense)
        if method:
            baselines.prune_with(method, model, batches[:-1])
        else:
            assert len(prune(model, batches, layers="all").refitted) == 3
        found, wanted = (it(unseen).logits.log_softmax(-1) for it in (model, dense))
        return F.kl_div(found, wanted, log_target=True, reduction="sum")

    assert divergence(None) < 0.8 * min(map(divergence, baselines.METHODS.values()))


@quick
@pytest.mark.parametrize(
    ("make", "dtype", "pattern"),
    [
        (models.llama, torch.bfloat16, "rowwise"),
        (models.gpt2, torch.float32, "transposable"),
        (models.gpt2, torch.float16, "rowwise"),
    ],
)
def test_only_the_selected_weights_change(make, dtype, pattern, device, capsys):
    model, batches = make().to(dtype), token_batches()
    dense, before = copy.deepcopy(model).eval(), everything(model)
    report = prune(model, batches, exclude="*.1.mlp", pattern=pattern, device=device)
    assert everything(model) == before

    changed = {k for k, it in model.state_dict().items() if not it.equal(dense.state_dict()[k])}
    assert changed == {f"{name}.weight" for name in report.pruned}
    assert changed == {f"{name}.weight" for name in models.mlp_weights(model) if ".0." in name}
    for weight in (matrix(model, name) for name in report.pruned):
        assert oracle.rows_are_24(weight)
        assert oracle.is_24_both_ways(weight) == (pattern == "transposable")
        assert not weight[weight == 0].signbit().any()
    losses = [it.eval()(batches[-1], labels=batches[-1]).loss.item() for it in (dense, model)]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-3
    assert [report.loss_before, report.loss_after] == pytest.approx(losses, rel=tolerance)
    assert (report.calibration_batches, report.held_out_batches) == (2, 1)
    assert f"held-out loss: {report.loss_before:.3f} before" in capsys.readouterr().out
    assert "skipped: excluded" in str(report)


@quick
def test_any_form_of_batch_and_any_mode_gives_the_same_weights():
    dense, batches = models.llama(num_hidden_layers=1), token_batches()

    def pruned(batches):
        with torch.inference_mode(False):
            model = copy.deepcopy(dense)
        prune(model, batches)
        return model.state_dict()

    expected = pruned(batches)
    oracle.assert_same(pruned((it,) for it in batches), expected)
    encodings = [transformers.BatchEncoding({"input_ids": it, "labels": it}) for it in batches]
    with torch.autocast("cpu"):
        oracle.assert_same(pruned(encodings), expected)
    with torch.inference_mode():
        oracle.assert_same(pruned([it.clone()] for it in batches), expected)


@quick
def test_padding_changes_neither_the_loss_nor_the_mask():
    dense, ids = models.llama(num_hidden_layers=1), token_batches()
    real = torch.arange(16) < torch.randint(8, 16, (12, 1))

    def pruned(pad):
        batches = [{"input_ids": it.where(real, pad), "attention_mask": real} for it in ids]
        return prune(model := copy.deepcopy(dense), batches).loss_before, model.state_dict()

    (loss, weights), (other_loss, other_weights) = pruned(0), pruned(9)
    torch.testing.assert_close(weights, other_weights)
    wanted = dense(ids[-1], real, labels=ids[-1].where(real, -100)).loss.item()
    assert loss == other_loss == pytest.approx(wanted)


@quick
@settings(max_examples=12)
@given(st.lists(st.integers(3, 19), min_size=2, max_size=4), st.integers(1, 3))
def test_any_chain_of_layers_ends_24_with_the_error_that_is_reported(widths, count):
    torch.manual_seed(0)
    pairs = ((nn.Linear(*it), nn.Tanh()) for it in itertools.pairwise(widths))
    model, batches = nn.Sequential(*itertools.chain(*pairs)), [*torch.randn(count, 9, widths[0])]
    dense = model(batches[-1])
    report = prune(model, batches, layers="*")
    assert all(oracle.rows_are_24(layer.weight) for layer in model[::2])
    error = (model(batches[-1]) - dense).norm() / dense.norm()
    assert report.output_error == pytest.approx(error.item(), rel=1e-3)
    assert ("held-out" in str(report)) == (count > 1)


@quick
def test_with_no_batches_a_language_model_samples_its_own(device, monkeypatch, capsys):
    monkeypatch.setattr(budget, "_FEWEST_TOKENS", 64)
    model = models.llama(intermediate_size=36)
    before = everything(model)
    report = prune(model, device=device)
    assert everything(model) == before
    assert len(report.pruned) == 6 == len(report.refitted) + len(report.not_refitted)
    assert f"pruning on {device}" in capsys.readouterr().err


def test_samples_follow_the_models_distribution_whatever_its_settings():
    model = models.llama(num_hidden_layers=1, initializer_range=0.3).eval()
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=list(range(32)))
    ids = sampling.sample_text(model, 4096, 8, torch.device("cpu"))
    assert ids.shape == (512, 8)
    rotated, ids = ids[::2], ids[1::2]
    assert ids[:, 0].unique().numel() == 1
    assert rotated[:, 0].unique().numel() > 20
    assert (rotated == ids[0, 0]).any(1).all()
    predicted = torch.distributions.Categorical(logits=model(ids).logits[:, :-1])
    surprise = -predicted.log_prob(ids[:, 1:]).mean()
    assert surprise.item() == pytest.approx(predicted.entropy().mean().item(), abs=0.08)


def test_a_rare_token_gets_its_share_except_in_the_rows_that_are_held_out():
    text = torch.full((512, 32), 7)
    text[0, 0], text[-1, -1] = 9, 11
    varied = sampling.with_rare_tokens(text)
    assert varied[-32:].equal(text[-32:])
    assert varied[:-32].unique().tolist() == [7, 9]
    assert (varied[:-32] == 9).float().mean() == pytest.approx(0.04, rel=0.15)


@pytest.mark.gpu
@pytest.mark.heavy
def test_sampling_gives_back_the_memory_that_its_cache_outgrows(monkeypatch):
    cache = 2**29  # four tensors of 256 sequences, 128 tokens and 1,024 floats
    monkeypatch.setattr(sampling, "_CACHE_BYTES", cache)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    sampling.sample_text(models.llama(head_dim=512), 256 * 128, 128, torch.device("cuda", 0))
    assert torch.cuda.max_memory_reserved() - before < 8 * cache


@quick
def test_the_report_says_why_an_mlp_is_not_refitted(monkeypatch):
    def reasons(model, sequences=12, **options):
        report = prune(model, token_batches(3, sequences), **options)
        assert all(it in str(report) for it in report.not_refitted.values())
        (reason,) = set(report.not_refitted.values())
        return reason

    assert "too few tokens" in reasons(models.gpt2())
    assert "only part" in reasons(models.gpt2(), layers="*.c_fc")
    hooked = models.llama(num_hidden_layers=1)
    hooked.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: -output)
    assert "hooks" in reasons(hooked)
    monkeypatch.setattr(mlp_solver, "refit", lambda *_: 1 / 0)
    with pytest.warns(Sparse24Warning, match="ZeroDivisionError"):
        assert "failed" in reasons(models.llama(num_hidden_layers=1))


@quick
def test_a_layer_that_is_24_or_never_called_is_left_alone():
    model = models.llama(num_hidden_layers=1)
    model.spare = models.mlp()
    prune(model, token_batches(), layers="*.up_proj")
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(Sparse24Warning, match="stay dense: spare.0, spare.2"):
        report = prune(model, token_batches())
    for name in ("model.layers.0.mlp.up_proj", "spare.0"):
        assert model.get_submodule(name).weight.equal(before[f"{name}.weight"])
        assert report.skipped[name] in ("already 2:4", "the batches gave it no input")


@quick
def test_experts_do_not_stay_dense_in_silence():
    model = models.mlp()
    model.experts = nn.Parameter(torch.ones(2, 4, 4))
    with pytest.warns(Sparse24Warning, match="stay dense: experts"):
        prune(model, [torch.randn(8, 16)], layers="all")


@quick
def test_endless_batches_are_cut_short(monkeypatch):
    monkeypatch.setattr(budget, "MOST_TOKENS", 100)
    report = prune(models.mlp(), itertools.repeat(torch.randn(25, 16)))
    assert report.calibration_batches + report.held_out_batches == 4


ROWS = torch.ones(4, 16)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (None, {}, "cannot sample its own text"),
        ([], {}, "is empty"),
        (ROWS, {}, "Put one batch in a list"),
        ({"input": ROWS}, {}, "Put one batch in a list"),
        (["text"], {}, "Tokenize text"),
        ([ROWS[:0]], {}, "an empty one"),
        ([(ROWS, ROWS)], {}, "leave out labels"),
        ([ROWS * torch.nan], {}, "not finite"),
        ([ROWS * torch.nan, ROWS], {}, "no finite, non-zero input"),
        ([ROWS], {"pattern": "row"}, "Did you mean 'rowwise'"),
        ([ROWS], {"layers": "fc"}, "matches no linear layer"),
        ([ROWS], {"layers": {"0": "activation"}}, "Only weights"),
        ([ROWS], {"device": "gpu"}, "device 'gpu' cannot be used"),
        ([ROWS], {"device": "meta"}, "cannot be used"),
    ],
)
def test_bad_arguments_are_refused(batches, options, message):
    before = copy.deepcopy((model := models.mlp()).state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        prune(model, batches, **options)
    oracle.assert_same(model.state_dict(), before)


def test_models_that_cannot_be_pruned_are_refused():
    convert(converted := models.mlp())
    for model, message in [
        (converted, "restore"),
        (torch.inference_mode()(models.mlp)(), "outside torch.inference_mode"),
        (models.mlp().to("meta"), "on meta"),
        (nn.Linear(budget.MOST_INPUTS + 4, 4), "32,768 inputs at most"),
    ]:
        with pytest.raises(ValueError, match=message):
            prune(model, [ROWS], layers="*")


def test_a_model_that_is_sharded_in_part_is_refused():
    model = models.llama(num_hidden_layers=1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model.model.layers[0].mlp, mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="is sharded"):
            prune(model, token_batches(), layers="all")
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.heavy
def test_gpu_memory_does_not_grow_with_depth():
    def peak(depth):
        model = models.llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=depth)
        torch.cuda.reset_peak_memory_stats()
        assert prune(model, token_batches(5, 128), layers="all", device="cuda").pruned
        return torch.cuda.max_memory_allocated()

    peak(1)
    assert peak(8) < peak(2) + 4 * 2**20


@quick
@pytest.mark.gpu
def test_ligers_own_mlp_is_refitted():
    liger = pytest.importorskip("liger_kernel.transformers")
    mlp = (model := models.llama(num_hidden_layers=1)).model.layers[0].mlp
    mlp.forward = liger.LigerSwiGLUMLP.forward.__get__(mlp)  # as Liger patches a loaded model
    assert len(prune(model, token_batches(), device="cuda").refitted) == 3
