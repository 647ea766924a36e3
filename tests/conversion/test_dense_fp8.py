"""`fp8="all"`: which layers it takes, and what they compute."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import Phase, convert, restore, set_sparsity
from tests import models, oracle
from tests.callbacks import runs
from tests.core.test_mvue_and_fp8 import gradients, rounded


@pytest.mark.parametrize("make", [lambda: nn.Linear(48, 32), lambda: Conv1D(32, 48)])
@pytest.mark.parametrize("tokens", [1, 197])
@pytest.mark.parametrize("how", ["eager", "repacking", "compiled"])
def test_a_layer_that_is_off_multiplies_its_whole_rounded_weight(device, make, tokens, how):
    options = {"pattern": "rowwise", "gradient": "dense", "weight_grad": "mvue"}
    (report,) = convert(layer := make().to(device), fp8="all", **options)
    set_sparsity(layer, False)
    layer.sp24.repacks = how == "repacking"
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if how == "compiled" else layer
    x, upstream = (torch.randn(tokens, n, device=device).bfloat16() for n in (48, 32))

    weight, inputs = (rounded(matrix, torch.float8_e4m3fn) for matrix in (layer.matrix, x))
    grad = rounded(upstream, torch.float8_e5m2, 2)
    expected = inputs @ weight.t() + layer.bias, grad @ weight, grad.t() @ inputs
    results = gradients(run, layer, x.requires_grad_(), upstream)
    for result, exact in zip(results, (*expected, upstream.double().sum(0)), strict=True):
        assert (result - exact).norm() < 0.005 * exact.norm()
    assert (report.dense_fp8, report.calls) == (True, 0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd, self.gate = nn.Linear(32, 24), nn.Linear(32, 16)
        self.experts = nn.ModuleList([models.mlp(32, 64)])


def test_heads_routers_and_exclusions_are_untouched():
    model = models.llama(tie_word_embeddings=False)
    model.model.extra = nn.ModuleDict({"moe": Experts(), "odd": nn.Linear(32, 24)})
    report = convert(model, fp8="all", exclude="*.k_proj")
    classes = {
        layer.name.rpartition(".")[2]: type(model.get_submodule(layer.name)) for layer in report
    }
    in_fp8 = {name for name, kind in classes.items() if kind.__name__ == "Fp8Linear"}
    assert in_fp8 == {"q_proj", "v_proj", "o_proj"}
    assert {classes[name] for name in ("lm_head", "k_proj", "gate", "odd")} == {nn.Linear}
    assert str(report).count("dense FP8") == 3
    assert set_sparsity(model, True) == len(report.converted) == 8


def test_copies_compute_the_same_and_restoring_prunes_only_the_selected_layers():
    model, x = models.llama(), runs.probe()["input_ids"]
    convert(model, fp8="all")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        convert(other, fp8="all")
        oracle.assert_same(other(x).logits, model(x).logits)
    restore(model)
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {
        nn.Linear
    }
    assert runs.is_24(model)
    assert model.model.layers[0].self_attn.q_proj.weight.all()


@pytest.mark.parametrize("make_run", runs.RUNS.values())
def test_a_run_is_in_fp8_in_every_phase_and_resumes_exactly(make_run, device, tmp_path):
    def run(folder, fp8):
        schedule, seen = [Phase(2), Phase(5, enabled=False)], []
        model = runs.small_llama()
        for module in (model.model.layers[0].mlp, model.model.layers[0].self_attn.o_proj):
            module.register_forward_hook(lambda _, __, y: seen.append(saves_fp8(y)))
        return make_run(model, tmp_path / folder, 7, device, schedule=schedule, fp8=fp8), seen

    def saves_fp8(y):
        return any(tensor is not None and tensor.itemsize == 1 for tensor in saved_by(y.grad_fn))

    def saved_by(node):
        return getattr(node, "saved_tensors", ())

    (whole, seen), (partly, seen_partly) = run("whole", "all"), run("partly", True)
    whole.fit(), partly.fit()
    assert seen == [True] * 14
    assert seen_partly[0::2] == [False] * 7
    assert seen_partly[1::2] == [False] * 2 + [True] * 3 + [False] * 2
    assert {type(module) for module in whole.model.modules() if isinstance(module, nn.Linear)} == {
        nn.Linear
    }
    losses = [run.model.cpu()(**runs.probe()).loss.item() for run in (whole, partly)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    for step in (1, 3, 6):
        resumed = run(f"resumed{step}", "all")[0].fit(whole.checkpoint(step))
        oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_calibration_sees_the_layers_of_a_dense_fp8_start(tmp_path):
    run = runs.LightningRun(runs.small_llama(), tmp_path, 20, recipe="prune", fp8="all").fit()
    assert all(layer.dense_fp8 and layer.calls for layer in run.callback.report().converted)
    assert all(map(oracle.rows_are_24, models.mlp_weights(run.model).values()))
