import pytest
import torch
import torch.nn.functional as F

from lightning_sp24 import Sparse24ActivationLinear, convert
from tests import models, oracle


@pytest.mark.parametrize("tokens", [0, 1, 7, 197])
@pytest.mark.parametrize("gradient", ["ste", "dense"])
@pytest.mark.parametrize(
    ("algo", "pattern"), [("largest_abs_notranspose", "rowwise"), ("optimal", "transposable")]
)
def test_values_and_gradients(device, tokens, gradient, algo, pattern):
    dtype = torch.bfloat16
    layer = Sparse24ActivationLinear(42, 30, True, device, dtype, algo=algo, gradient=gradient)
    x, upstream = (torch.randn(tokens, n, device=device, dtype=dtype) for n in (42, 30))
    mask = oracle.mask_for(x, pattern) if tokens else x.bool()

    def masked_dense(dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in (x * mask, *layer.parameters())]
        y = F.linear(*leaves)
        grad_x, *others = torch.autograd.grad(y, leaves, upstream.to(dtype))
        return y, grad_x * (gradient == "ste" or mask), *others

    y = layer(x.requires_grad_())
    results = y, *torch.autograd.grad(y, (x, *layer.parameters()), upstream)
    for three in zip(results, masked_dense(dtype), masked_dense(torch.float64), strict=True):
        oracle.assert_as_accurate(*three)


def test_by_default_each_token_is_independent_of_the_others(device):
    layer = Sparse24ActivationLinear(32, 16, device=device, dtype=torch.bfloat16)
    x = torch.randn(2, 6, 32, device=device, dtype=torch.bfloat16)
    others_changed = 100 * torch.randn_like(x)
    others_changed[1, 1] = x[1, 1]
    others_changed[1, 2, 5] = torch.nan
    assert torch.equal(layer(x)[1, 1], layer(others_changed)[1, 1])


def test_a_converted_causal_model_does_not_see_the_future():
    model = models.llama()
    report = convert(model, {"mlp": "weight", "*.down_proj": "activation"})
    assert [layer.target for layer in report.converted] == ["weight", "weight", "activation"] * 2
    assert isinstance(model.model.layers[0].mlp.down_proj, Sparse24ActivationLinear)
    tokens = torch.arange(8).unsqueeze(0)
    changed = tokens.where(tokens < 5, 60)
    assert torch.equal(model(tokens).logits[:, :5], model(changed).logits[:, :5])
