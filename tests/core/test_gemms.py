"""Any operand of any GEMM can be the sparse one."""

import pytest
import torch
from torch import nn

from lightning_sp24 import convert
from lightning_sp24.core.gemms import MVUE, Gemm, Gemms
from lightning_sp24.rules import Rule
from tests import oracle

OPERANDS = {
    "forward": ("input", "weight"),
    "dgrad": ("gradient", "weight"),
    "wgrad": ("gradient", "input"),
}
CASES = [(gemm, role) for gemm, roles in OPERANDS.items() for role in roles]


def layer_and_data(device, gemms):
    convert(layer := nn.Linear(48, 32, bias=False).to(device, torch.bfloat16))
    layer.sp24.gemms = gemms
    x, grad = (torch.randn(40, width, device=device).bfloat16() for width in (48, 32))
    return layer, x.requires_grad_(), grad


def results(run, layer, x, grad):
    return (y := run(x)), *torch.autograd.grad(y, (x, layer.weight), grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("gemm", "role"), CASES)
def test_the_named_operand_is_pruned_along_the_summed_axis(device, gemm, role, compiled):
    layer, x, grad = layer_and_data(device, Gemms(**{gemm: Gemm(role, Rule.ROWWISE_ABS)}))
    whole = {"input": x, "weight": layer.weight, "gradient": grad}

    def operand(name, used_by, transposed):
        matrix = whole[name].detach().double()
        if (gemm, role) == ("forward", name):  # which is part of the model
            matrix = matrix * oracle.rowwise_mask(matrix)
        matrix = matrix.t() if transposed else matrix
        return matrix * oracle.rowwise_mask(matrix) if (gemm, role) == (used_by, name) else matrix

    expected = (
        operand("input", "forward", False) @ operand("weight", "forward", False).t(),
        operand("gradient", "dgrad", False) @ operand("weight", "dgrad", True).t(),
        operand("gradient", "wgrad", True) @ operand("input", "wgrad", True).t(),
    )
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for found, exact in zip(results(run, layer, x, grad), expected, strict=True):
        assert (found - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("gemm", "role"), CASES[2:])
def test_the_estimate_of_any_backward_operand_is_unbiased(device, gemm, role, fp8):
    gemms = Gemms(*[Gemm(fp8=fp8)] * 3)._replace(**{gemm: Gemm(role, MVUE, fp8)})
    layer, x, grad = layer_and_data(device, gemms)
    exact = (
        grad.double() @ layer.weight.double() if gemm == "dgrad" else grad.double().t() @ x.double()
    )
    draws = torch.stack([results(layer, layer, x, grad)[1 + (gemm == "wgrad")] for _ in range(100)])
    assert (draws[0] - exact).norm() > 0.4 * exact.norm()
    assert (draws.double().mean(0) - exact).norm() < 0.13 * exact.norm()
