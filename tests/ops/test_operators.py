"""The registered operators, and cuSPARSELt's tuning."""

import pytest
import torch

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends import blocks, cusparselt
from lightning_sp24.backends.grouped import row_multiple
from lightning_sp24.core import experts, grouped, mlp, operators
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.plan import plan_for
from lightning_sp24.core.routing import sort_choices
from lightning_sp24.rules import Rule
from tests import oracle

E4M3 = torch.float8_e4m3fn
OPCHECK_TESTS = (
    "test_schema",
    "test_autograd_registration",
    "test_faketensor",
    "test_aot_dispatch_dynamic",
)


def layer_calls(x, bias, backend):
    weight, token = x.float().requires_grad_(), torch.zeros(1, dtype=torch.uint8, device=x.device)
    config = LayerConfig.parse("weight", Rule.OPTIMAL, "dense", backend)
    with torch.autocast(x.device.type, x.dtype):
        plan = plan_for(config, x[:9].requires_grad_(), weight, bias.clone().requires_grad_(), True)
    forward = operators.plan_as_text(plan), x[:9], None, weight.detach(), bias, None, token
    yield "linear_forward", forward
    y, columns, mask = torch.ops.lightning_sp24.linear_forward(*forward)
    yield "linear_backward", (forward[0], y, None, x[:9], None, columns, None, mask)


def mlp_calls(device):
    x, weight = (torch.randn(n, 48, device=device, dtype=torch.bfloat16) for n in (9, 48))
    token = torch.zeros(1, dtype=torch.uint8, device=device)
    layer = LayerConfig.parse("weight", Rule.OPTIMAL, "ste", "auto"), facts(weight), None, False
    plan = mlp.make_plan(Activation.GELU, facts(x), None, True, True, layer, layer)
    forward = operators._mlp_as_text(plan), x, None, [weight, -weight, *[None] * 4, token, token]
    yield "mlp_forward", forward
    y, source, up, down = torch.ops.lightning_sp24.mlp_forward(*forward)
    saved = [x, None, source, None, None, None, up, None, None, down, None, None]
    yield "mlp_backward", (forward[0], y, None, saved)


def grouped_calls(device):
    x, stack = (
        torch.randn(it, device=device, dtype=torch.bfloat16) for it in ((9, 64), (3, 64, 64))
    )
    layer = LayerConfig.parse("weight", Rule.OPTIMAL, "dense", "auto"), facts(stack), False
    plan = experts.make_plan(Activation.GELU, facts(x), True, None, True, False, layer, layer)
    # The last rows are in use too, or they would hold what was in memory.
    ends, *indices = sort_choices(
        torch.randint(3, (9, 2), device=device), 3, row_multiple(x.device)
    )
    ends[-1] = len(indices[0])
    routed = [torch.rand(9, 2, device=device), ends, *indices]
    forward = grouped._as_text(plan), x, routed + [stack.flatten(0, 1), None, None, None] * 2
    yield "experts_forward", forward
    y, inner, outputs, *packed = torch.ops.lightning_sp24.experts_forward(*forward)
    held = [packed[0], None, packed[1], packed[2], None, packed[3]]
    yield "experts_backward", (forward[0], y, [x, *routed, inner, None, outputs, *held])


def facts(learning):
    return learning.shape, learning.dtype, learning.device, True


def example_calls(backend, device):
    x = torch.randn(70, 44, device=device, dtype=torch.bfloat16)
    one, bias = torch.ones((), device=device), torch.randn(70, device=device)
    storage, _, mask, _ = ops.sparsify(x, x.dtype, Rule.OPTIMAL, backend)
    yield "sparsify", (x.t(), x.dtype, Rule.OPTIMAL.value, None, backend, True, True, None, None)
    yield "sparsify", (x.float(), x.dtype, 0, mask, backend, True, False, None, None)
    yield "unpack", (storage, 70, 44, x.dtype, backend)
    yield "map_values", ("mul", [storage, storage], 70, 44, x.dtype, backend, 0.0, "")
    yield "apply_mask", (x, mask, backend, 2.0, 0.5)
    yield "matmul", (storage, 70, x[:9], bias, False, backend, None)
    yield "matmul", (storage, 70, x[:9], None, True, backend, torch.float32)
    yield (
        "unpack_blocks",
        (blocks.pack(x.cpu() * oracle.rowwise_mask(x.cpu())).to(device), 70, 44, x.dtype),
    )
    yield "observe", (x, None, torch.tensor([-1]), False)
    yield from layer_calls(x, bias, "auto" if backend == "native" else backend)
    yield from grouped_calls(device)
    if backend != "cusparselt":
        yield from mlp_calls(device)
        fp8 = ops.sparsify(x, E4M3, Rule.OPTIMAL, backend).rows
        yield (
            "scaled_matmul",
            (fp8, E4M3, 70, x.to(E4M3), one, one, bias, False, backend, x.dtype, True),
        )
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
        if name == "scaled_matmul":
            # torch's schema test cannot compare FP8 inputs, so its check for writes is made here.
            tests, before = tests[1:], [args[i].clone() for i in (0, 3)]
            operator(*args)
            oracle.assert_same([args[i].float() for i in (0, 3)], [t.float() for t in before])
        checks = torch.library.opcheck(operator, args, test_utils=tests)
        assert set(checks.values()) == {"SUCCESS"}
        checked.add(f"lightning_sp24::{name}")
    registered = {
        n for n in torch._C._dispatch_get_all_op_names() if n.startswith("lightning_sp24::")
    }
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
