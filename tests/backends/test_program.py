"""A recorded pass is one C call, and does what its launches do one by one."""

import itertools
import re
from array import array
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import backends, convert, set_sparsity
from lightning_sp24.backends import devices, kernels, noise, program
from lightning_sp24.backends.base import Forms, Loss, Term
from tests import oracle
from tests.backends.test_kernels import needs_hopper
from tests.core.test_mlp import Gated, Plain, data, results

SETTINGS = [
    {"pattern": pattern, "gradient": gradient, "weight_grad": weight_grad, "fp8": fp8}
    for pattern, gradient, weight_grad, fp8 in itertools.product(
        ("transposable", "rowwise"), ("ste", "dense"), ("exact", "mvue"), (False, True)
    )
] + [{"layers": {"*": "activation"}, "gradient": "dense"}]
SETTINGS[:0] = [
    {"gemms": gemms, "fp8": fp8} for gemms in ("wgrad", "dgrad+wgrad") for fp8 in (False, True)
] + [{"gemms": "forward+auto+wgrad", "pattern": "rowwise", "fp8": fp8} for fp8 in (False, True)]


def calls_of_layers(device, options):
    """Each runs forward and backward, and gives the output and the gradients."""
    sizes, options = (48, 80) if options.get("fp8") else (44, 70), dict(options)
    gemms = options.pop("gemms", "")
    for layer, dtype, repacks in (
        (nn.Linear(*sizes), torch.float32, False),
        (nn.Linear(*sizes, bias=False), torch.bfloat16, True),
        (Conv1D(*sizes[::-1]), torch.float32, False),
    ):
        convert(nn.Sequential(layer.to(device, dtype)), **{"layers": "all"} | options)
        layer.sp24.repacks = repacks and "layers" not in options
        layer.sp24.gemms = layer.sp24.config.gemms(named=gemms or None)
        for leading in ((3, 43), (64,), ()):
            x = torch.randn(*leading, sizes[0], device=device, dtype=dtype, requires_grad=True)
            upstream = torch.randn(*leading, sizes[1], device=device, dtype=torch.bfloat16)

            def call(layer=layer, x=x, upstream=upstream):
                noise.seek(x.device, 0, 0)
                with torch.autocast(device, torch.bfloat16):
                    y = layer(x)
                return y, *torch.autograd.grad(y, (x, *layer.parameters()), upstream)

            yield call


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("fewest_outputs", [0, 1 << 30], ids=["native", "dense"])
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_a_replay_gives_the_bits_of_its_launches(options, fewest_outputs, monkeypatch, undecided):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", fewest_outputs)
    for call in calls_of_layers("cuda", options):
        recorded, replayed = call(), call()
        with monkeypatch.context() as patch:
            patch.setattr(program, "replay", lambda function, *args: function(*args))
            one_by_one = call()
        oracle.assert_same(recorded, one_by_one)
        oracle.assert_same(replayed, one_by_one)


def fields_by_operation():
    """From the C header: for each word of a launch, whether it is a pointer."""
    header = re.sub("//.*", "", (Path(__file__).parents[2] / "csrc/api.h").read_text())
    structs = {"Sp24Queue": []}
    for name, body in re.findall(r"struct (\w+) {(.*?)};", header, re.DOTALL)[1:]:
        structs[name] = [
            is_pointer
            for declaration in body.split(";")[:-1]
            for field in declaration.split(",")
            for is_pointer in structs.get(declaration.split()[0], ["*" in field])
        ]
    return {
        operation: structs.get(f"Sp24{operation.name.title().replace('_', '')}Args")
        for operation in kernels.Operation
    }


@pytest.mark.parametrize("fewest_outputs", [0, 1 << 30], ids=["native", "dense"])
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_each_pass_is_one_call_that_fits_the_header(options, fewest_outputs, monkeypatch, c_calls):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", fewest_outputs)
    for call in calls_of_layers("cpu", options):
        c_calls.clear()
        call()
        assert_two_well_formed(c_calls)


@pytest.mark.parametrize("fewest_outputs", [0, 1 << 30], ids=["native", "dense"])
@pytest.mark.parametrize("options", SETTINGS[:-1], ids=str)
@pytest.mark.parametrize("kind", [Plain, Gated])
def test_so_is_each_pass_of_an_mlp(kind, options, fewest_outputs, monkeypatch, c_calls, in_a_run):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", fewest_outputs)
    run = in_a_run(model := kind(), **options)
    run.begin_batch(1, ends_step=True, measured=False)  # the first step measures its operands
    c_calls.clear()
    results(model, model, *data("cpu", 3, 43))
    assert_two_well_formed(c_calls)


@pytest.mark.parametrize("kind", [Plain, Gated])
def test_so_is_each_pass_in_dense_fp8(kind, monkeypatch, c_calls):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 0)
    convert(model := kind(), fp8="all")
    set_sparsity(model, False)
    results(model, model, *data("cpu", 3, 43))
    assert_two_well_formed(c_calls)


def test_the_launches_of_a_loss_fit_the_header(c_calls):
    logits, weights, backend = torch.zeros(2, 8).half(), torch.ones(2), backends.BACKENDS["native"]
    term = Term(logits, backend.divergence(logits, logits, weights.bool(), 1)[1], weights)
    for terms in ((term, None), (None, term)):
        backend.loss_gradient(Loss(logits, *terms), Forms(plain=True))
    for operation, _, _, *words, _ in (array("q", code) for code, _ in c_calls):
        fields = zip(fields_by_operation()[operation], words, strict=True)
        assert all(not 0 < word < 4096 for is_pointer, word in fields if is_pointer)


def test_an_unmeasured_gpu_is_named_once(monkeypatch, c_calls, force):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 0)
    force(devices.AMPERE)
    with pytest.warns(Warning, match="The Ampere GPU gets a portable kernel.*estimate") as caught:
        [call() for call in calls_of_layers("cpu", {})]
    assert len(caught) == 1


def assert_two_well_formed(c_calls):
    assert len(c_calls) == 2
    fields = fields_by_operation()
    for code, buffers in c_calls:
        words = iter(array("q", code))
        while operation := next(words):
            count, relative = next(words), next(words)
            assert count == len(fields[operation])
            for place, (is_pointer, word) in enumerate(zip(fields[operation], words)):  # noqa: B905
                if relative >> place & 1:
                    assert is_pointer
                    assert word >> 48 < len(buffers)
                elif is_pointer:  # no other address outlives the call that was recorded
                    assert word in (0, noise.key(torch.device("cpu")).data_ptr())


def test_a_dispatch_mode_sees_the_layers_work(c_calls):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **(kwargs or {}))

    call = next(calls_of_layers("cpu", {}))
    with Watch():
        call()
    assert {"lightning_sp24::block_forward", "lightning_sp24::block_backward"} <= set(seen)
    assert len(c_calls) == 2
