"""The registered operators, and cuSPARSELt's tuning."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lightning_sp24 import convert, ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends import cusparselt
from lightning_sp24.nn.block import call
from lightning_sp24.rules import Rule
from lightning_sp24.serving import packed_gemm
from tests import oracle

E4M3 = torch.float8_e4m3fn
OPCHECK_TESTS = (
    "test_schema",
    "test_autograd_registration",
    "test_faketensor",
    "test_aot_dispatch_dynamic",
)


class Calls(TorchDispatchMode):
    """Notes the calls of the blocks' operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (name := operator.name().removeprefix("lightning_sp24::")).startswith("block_"):
            self.seen.append((name, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return operator(*args, **(kwargs or {}))


def block_calls(backend, device):
    backend, x = "auto" if backend == "native" else backend, torch.randn(9, 64, device=device)
    mlp = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    blocks = [(nn.Linear(64, 70), (), {"gradient": "dense"})]
    blocks += [(nn.Sequential(nn.Linear(64, 48)), (), {"layers": {"0": "activation"}})]
    if device == "cpu":  # a GPU leaves the rows after the last expert's as they were in memory
        config = transformers.MixtralConfig(
            hidden_size=64, intermediate_size=64, num_local_experts=3
        )
        experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
        for parameter in experts.parameters():
            nn.init.normal_(parameter)
        scores, chosen = torch.rand(9, 3, requires_grad=True).topk(2)
        blocks += [(experts, (chosen, scores), {"gradient": "dense"})]
    calls = Calls()
    for block, routing, options in blocks:
        convert(block.to(device, torch.bfloat16), backend=backend, **options)
        with calls:
            block(x.bfloat16().requires_grad_(), *routing).sum().backward()
    assert len(calls.seen) == 2 * len(blocks)
    if backend != "cusparselt":  # a dispatch mode alone would see its layers one by one
        convert(mlp.to(device, torch.bfloat16), backend=backend, pattern="rowwise")
        states, parameters = [mlp[0].sp24, mlp[2].sp24], list(mlp.parameters())
        with calls:
            call(states, x.bfloat16(), parameters, False, Activation.GELU).sum().backward()
    return calls.seen


def example_calls(backend, device):
    x = torch.randn(70, 44, device=device, dtype=torch.bfloat16)
    one, bias = torch.ones((), device=device), torch.randn(70, device=device)
    storage, _, mask = ops.sparsify(x, x.dtype, Rule.OPTIMAL, backend)
    yield "sparsify", (x.t(), x.dtype, Rule.OPTIMAL.value, None, backend, True, True)
    yield "sparsify", (x.float(), x.dtype, 0, mask, backend, True, False)
    yield "unpack", (storage, 70, 44, x.dtype, backend)
    yield "map_values", (storage, [storage], 70, 44, "mul", x.dtype, backend, 0.0, "")
    yield "apply_mask", (x, mask, backend, 2.0, 0.5)
    yield "matmul", (storage, 70, x[:9], bias, False, backend, None)
    yield "matmul", (storage, 70, x[:9], None, True, backend, torch.float32)
    for is_fp8 in (False, True):
        packed = packed_gemm.pack(x * oracle.rowwise_mask(x), is_fp8)
        yield "unpack_blocks", (*packed, 70, 44, x.dtype)
    if backend == "native":
        yield "matmul_fp8", (x[:9], *packed, 70, bias, None, None)
        stack = packed_gemm.pack(x.new_zeros((128, 64)).fill_diagonal_(1), True)
        yield "matmul_chosen", (x.new_ones((2, 64)), *stack, 64, torch.arange(2, device=device))
    yield "observe", (x, x, None, torch.tensor([-1]))
    yield from block_calls(backend, device)
    if backend != "cusparselt":
        fp8 = ops.sparsify(x, E4M3, Rule.OPTIMAL, backend).rows
        yield "matmul", (fp8, 70, x.to(E4M3), bias, False, backend, x.dtype, one, one)
        # Under a zero in every pair of rows the estimate is not random.
        certain = x * (torch.arange(70, device=device) % 2).unsqueeze(1)
        yield "prepare", (certain, x.dtype, None, [False, False, True, True], backend)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("reference", "cpu"),
        pytest.param("native", "cuda", marks=pytest.mark.gpu),
        pytest.param("cusparselt", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_operator_passes_opcheck(backend, device):
    checked = set()
    for name, args in example_calls(backend, device):
        operator, tests = getattr(torch.ops.lightning_sp24, name).default, OPCHECK_TESTS
        if name == "matmul" and args[2].dtype == E4M3:
            # torch's schema test cannot compare FP8 inputs, so its check for writes is made here.
            tests, before = tests[1:], [args[i].clone() for i in (0, 2)]
            operator(*args)
            oracle.assert_same([args[i].float() for i in (0, 2)], [t.float() for t in before])
        checks = torch.library.opcheck(operator, args, test_utils=tests)
        assert set(checks.values()) == {"SUCCESS"}
        checked.add(f"lightning_sp24::{name}")
    registered = {
        n for n in torch._C._dispatch_get_all_op_names() if n.startswith("lightning_sp24::")
    }
    if device == "cpu":  # these are only kernels
        registered -= {"lightning_sp24::matmul_fp8", "lightning_sp24::matmul_chosen"}
    assert checked == registered or backend == "cusparselt"


@pytest.mark.gpu
def test_cusparselt_tunes_once_per_shape_class_and_rejects_wrong_algorithms(monkeypatch):
    weight, x = (torch.randn(n, 256, device="cuda", dtype=torch.bfloat16) for n in (384, 500))
    packed = ops.sparsify(weight, weight.dtype, Rule.OPTIMAL, "cusparselt")
    masked, tried, real = weight * oracle.optimal_mask(weight), [], torch._cslt_sparse_mm

    def only_the_second_is_right(*args, alg_id, **kwargs):
        tried.append(alg_id)
        result = real(*args, alg_id=alg_id, **kwargs)
        return result if alg_id == 1 else result.flip(0)

    def multiply(tokens):
        tried.clear()
        return ops.matmul(packed.rows, 384, x[:tokens], None, False, "cusparselt")

    monkeypatch.setattr(cusparselt, "_TUNED", {})
    monkeypatch.setattr(torch, "_cslt_sparse_mm", only_the_second_is_right)
    multiply(500)
    assert tried == [0]

    monkeypatch.delenv("LIGHTNING_SP24_TUNE")
    rng = torch.cuda.get_rng_state()
    oracle.assert_as_accurate(multiply(500), x @ masked.t(), x.double() @ masked.double().t())
    assert len(set(tried)) > 2
    assert torch.equal(rng, torch.cuda.get_rng_state())
    multiply(300)
    assert tried == [1]
