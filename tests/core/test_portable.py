"""Tools that cannot carry our operators: torch.func, torch.jit.trace and ONNX export."""

import copy

import pytest
import torch

from lightning_sp24 import Sparse24Warning, convert, pack_for_inference, restore
from tests import mixtures, models, oracle
from tests.core.test_mlp import masked_copy


@pytest.mark.parametrize("gradient", ["ste", "dense"])
@pytest.mark.parametrize("target", ["weight", "activation"])
def test_per_sample_gradients_are_those_of_backward(gradient, target):
    model, x = models.mlp(), torch.randn(3, 16)
    convert(model, {"all": target}, gradient=gradient)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).square().sum()

    parameters = {name: weight.detach() for name, weight in model.named_parameters()}
    with pytest.warns(Sparse24Warning, match=r"torch\.func.*dense kernels"):
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    model(x[1]).square().sum().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(gradients[name][1], parameter.grad)


def after_a_step(in_a_run, model):
    session = in_a_run(model)
    model(torch.randn(8, 16, device=model[0].weight.device)).sum().backward()
    models.standing_still(model.parameters()).step()
    session.end_batch(ends_step=True)


@pytest.mark.parametrize("state", ["converted", "in a run", "packed"])
def test_a_trace_gives_the_masked_model_for_other_inputs(device, in_a_run, state):
    model = models.mlp().to(device, torch.bfloat16)
    masked = masked_copy(model)
    if state == "packed":
        pack_for_inference(model := copy.deepcopy(masked))
    elif state == "converted":
        convert(model)
    else:
        after_a_step(in_a_run, model.float())
        masked.float()
    x, other = torch.randn(2, 8, 16, device=device, dtype=masked[0].weight.dtype)
    with torch.no_grad():
        traced = torch.jit.trace(model, x, check_trace=False)
        torch.testing.assert_close(traced(other), masked(other), rtol=0.02, atol=0.02)


def test_onnx_export_during_a_run(in_a_run, tmp_path):
    onnxruntime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    model, x, path = models.mlp(), torch.randn(8, 16), tmp_path / "model.onnx"
    expected = masked_copy(model)(x)
    after_a_step(in_a_run, model)
    torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(result), expected)


def test_onnx_export_of_a_model_that_is_only_converted_names_the_remedy(tmp_path):
    pytest.importorskip("onnxscript")
    convert(model := models.mlp())
    with pytest.raises(RuntimeError, match=r"restore\(\) on a copy"):
        torch.onnx.export(model, (torch.randn(8, 16),), tmp_path / "model.onnx", verbose=False)


def test_saving_a_converted_model_says_that_it_is_unmasked(recwarn):
    convert(model := models.mlp())
    with pytest.warns(Sparse24Warning, match=r"unmasked weights.*restore\(\)"):
        assert model.state_dict()["0.weight"].all()
    restore(model)
    assert oracle.is_24_both_ways(model.state_dict()["0.weight"])
    assert not recwarn


@pytest.mark.parametrize("make", [models.llama, models.gpt2, mixtures.mixture])
def test_save_pretrained_writes_the_model_that_is_computing(make, tmp_path):
    model, ids = make().eval(), torch.randint(32, (2, 8))
    convert(model.base_model)
    before = copy.deepcopy(dict(model.named_parameters()))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    oracle.assert_same(dict(model.named_parameters()), before)
