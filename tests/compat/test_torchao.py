import copy
import io
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import Sparse24Warning, pack_for_inference, restore
from lightning_sp24.compat.torchao import (
    GRADIENT_TYPE,
    SemiSparseActivationLinear,
    SemiSparseLinear,
    semi_structured_sparsify,
    semi_structured_sparsify_like,
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)
from tests import oracle

CONFIG = {"mlp.up": SemiSparseLinear, "mlp.down": SemiSparseActivationLinear}


def integers(*shape, device="cpu"):
    """Few and small, so that every sum is exact in fp16."""
    return torch.randint(-2, 3, shape, device=device).half()


def make_model(device="cpu"):
    mlp = OrderedDict(up=nn.Linear(16, 32), down=nn.Linear(32, 16, bias=False))
    model = nn.Sequential(OrderedDict(mlp=nn.Sequential(mlp))).to(device, torch.float16)
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape, device=device)
    return model


def straight_through(matrix):
    return matrix - (matrix * ~oracle.greedy_mask(matrix, signed=True)).detach()


def as_torchao(model, x):
    up, down = model.mlp
    hidden = F.linear(x, straight_through(up.weight), up.bias)
    return F.linear(straight_through(hidden), down.weight)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_checkpoint_computes_the_same_function_and_trains_on(device, compiled):
    trained, model = make_model(device), make_model(device)
    swap_linear_with_semi_sparse_linear(model, CONFIG)
    model.load_state_dict(trained.state_dict())
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    x, grad = integers(16, 16, device=device), integers(16, 16, device=device)
    results = []
    for module, function in ((model, run), (trained, lambda x: as_torchao(trained, x))):
        leaf = x.clone().requires_grad_()
        (output := function(leaf)).backward(grad)
        results.append([output, leaf.grad, *(weight.grad for weight in module.parameters())])
    oracle.assert_same(*results)
    oracle.assert_same(model.state_dict(), trained.state_dict())


def test_new_copied_and_saved_layers_keep_the_signed_rule():
    layer, x, file = (
        SemiSparseLinear(16, 8, False, "cpu", torch.float64),
        torch.eye(16),
        io.BytesIO(),
    )
    torch.save(layer, file)
    file.seek(0)
    for twin in (layer, copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert type(twin) is SemiSparseLinear
        oracle.assert_same(twin(x.double()).t(), straight_through(layer.weight))


def test_swapping_there_and_back_keeps_the_parameters_unmasked():
    model = make_model().eval()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    swap_linear_with_semi_sparse_linear(model, dict.fromkeys(CONFIG, SemiSparseLinear))
    swap_linear_with_semi_sparse_linear(model, CONFIG)
    assert list(map(type, model.mlp)) == list(CONFIG.values())
    model(torch.ones(4, 16).half())
    swap_semi_sparse_linear_with_linear(model)
    assert all(type(layer) is nn.Linear and not layer.training for layer in model.mlp)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    oracle.assert_same(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.filterwarnings("ignore:The packed weights take")
@pytest.mark.parametrize("finish", [restore, pack_for_inference])
def test_restoring_and_packing_keep_the_function(device, finish):
    model, x = make_model(device), integers(8, 16, device=device)
    up, down = model.mlp
    expected = down(F.linear(x, straight_through(up.weight), up.bias))
    swap_linear_with_semi_sparse_linear(model, {"mlp.up": SemiSparseLinear})
    finish(model)
    assert not isinstance(model.mlp.up, SemiSparseLinear)
    with torch.no_grad():
        oracle.assert_same(model(x), expected)


@pytest.mark.filterwarnings("error")
def test_current_names_a_part_of_the_model():
    model = make_model()
    swap_linear_with_semi_sparse_linear(model.mlp, CONFIG | {"head": SemiSparseLinear}, "mlp")
    assert list(map(type, model.mlp)) == list(CONFIG.values())


def test_a_misspelt_name_warns():
    model = make_model()
    with pytest.warns(Sparse24Warning, match="'mlp.upp'.*Did you mean 'mlp.up'"):
        swap_linear_with_semi_sparse_linear(model, CONFIG | {"mlp.upp": SemiSparseLinear})
    assert list(map(type, model.mlp)) == list(CONFIG.values())


def test_every_linear_layer_of_a_transformer_can_be_named():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval()
    masked, x = copy.deepcopy(block), torch.randn(2, 4, 16)
    for layer in (masked.linear1, masked.linear2):
        layer.weight.data = straight_through(layer.weight.data)
    names = [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    with pytest.warns(Sparse24Warning, match=r"stay dense.*self_attn\.out_proj"):
        swap_linear_with_semi_sparse_linear(block, dict.fromkeys(names, SemiSparseLinear))
    with torch.no_grad():
        torch.testing.assert_close(block(x), masked(x))


def test_losing_a_hook_or_a_forward_warns():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    (hooked := nn.Linear(4, 4)).register_forward_hook(lambda *_: None)
    for layer, message in ((Doubled(4, 4), "Doubled.*own forward"), (hooked, "hooks")):
        with pytest.warns(Sparse24Warning, match=message):
            assert SemiSparseLinear.from_dense(layer).weight is layer.weight


@pytest.mark.parametrize("fault", ["config", "lazy", "parametrized"])
def test_an_error_leaves_the_model_as_it_was(fault):
    model, config = make_model(), dict(CONFIG)
    if fault == "config":
        config["mlp.down"] = "activation"
    elif fault == "lazy":
        model.mlp.down = nn.LazyLinear(16)
    else:
        nn.utils.parametrizations.weight_norm(model.mlp.down)
    with pytest.raises(TypeError, match="Give the class" if fault == "config" else "Swap before"):
        swap_linear_with_semi_sparse_linear(model, config)
    assert type(model.mlp.up) is nn.Linear


@pytest.mark.parametrize("options", [{}, {"backend": ""}, {"backend": "cusparselt"}], ids=str)
def test_sparsify_is_signed_and_straight_through(device, options):
    x, grad = integers(16, 32, device=device).requires_grad_(), integers(16, 32, device=device)
    sparse = semi_structured_sparsify(semi_structured_sparsify(x, **options), **options)
    sparse.backward(grad)
    oracle.assert_same(sparse.to_dense(), straight_through(x))
    oracle.assert_same(x.grad, grad)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("gradient", [(), *((mode,) for mode in GRADIENT_TYPE)], ids=str)
def test_sparsify_like(device, gradient, compiled):
    def like(x, source):
        pattern = semi_structured_sparsify(source)
        return semi_structured_sparsify_like(x, pattern, *gradient).to_dense()

    x, source, grad = (integers(16, 32, device=device) for _ in range(3))
    run = torch.compile(like, backend="aot_eager", fullgraph=True) if compiled else like
    (result := run(x.requires_grad_(), source)).backward(grad)
    mask = oracle.greedy_mask(source, signed=True)
    oracle.assert_same(result, x * mask)
    oracle.assert_same(x.grad, grad if GRADIENT_TYPE.STE in gradient else grad * mask)


@pytest.mark.gpu
def test_a_layer_has_the_mask_of_the_kernel_that_torchao_calls():
    tie_free = torch.rand(32, 32, 16, device="cuda").argsort(-1) - 8
    layer = SemiSparseLinear(128, 128, False, "cuda", torch.float16)
    layer.weight.data = weight = oracle.untile(tie_free, (128, 128)).half().contiguous()
    thread_masks = torch._sparse_semi_structured_tile(weight, "", True)[4]
    expected = torch._sparse_semi_structured_apply_dense(weight, thread_masks)
    assert torch.equal(layer(torch.eye(128).to(weight)).t(), expected)
