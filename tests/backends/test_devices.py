"""The device table, and what a run does under each entry."""

import copy
from array import array

import peft
import pytest
import torch

from lightning_sp24 import Sparse24Linear, Sparse24Session, Sparse24TrainerCallback, backends
from lightning_sp24.backends import devices, kernels
from lightning_sp24.backends.devices import ADA, AMPERE, BLACKWELL, HOPPER
from lightning_sp24.backends.kernels import Operation
from lightning_sp24.core import plan
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.rules import Rule
from tests import models
from tests.backends.test_kernels import needs_hopper
from tests.core.test_mlp import relative_error

GPU = torch.device("cuda", 0)
SPARSE = {Operation.GEMM, Operation.GROUPED_GEMM, Operation.SPARSIFY}


def test_each_compute_capability_has_its_entry(monkeypatch):
    entries = {(8, 0): AMPERE, (8, 6): AMPERE, (8, 7): AMPERE, (8, 9): ADA, (9, 0): HOPPER}
    entries |= dict.fromkeys([(10, 0), (10, 3), (11, 0), (12, 0), (12, 1)], BLACKWELL)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability: capability)
    assert {key: devices.architecture.__wrapped__(key) for key in entries} == entries


def planned(named, fp8, backend="auto"):
    """The GEMMs of a large layer in front of an activation, for which no GPU is needed."""
    gemms = LayerConfig.parse("weight", Rule.OPTIMAL, "ste", backend, fp8=fp8).gemms
    matrix = torch.Size((4096, 4096)), torch.bfloat16, GPU, True
    request = gemms(named=named, opens_mlp=True), backend, False, False, False, matrix, None
    (layer,) = plan.make_plan(matrix, None, True, None, False, None, (), request).layers
    assert layer.backend == "native"
    return layer.gemms


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("entry", "fp8", "backend", "is_sparse"),
    [
        (HOPPER, "all", "auto", True),
        (ADA, "all", "auto", False),
        (ADA, "all", "native", False),
        (ADA, False, "native", True),
        (BLACKWELL, True, "auto", False),
        (BLACKWELL, False, "auto", False),
        (AMPERE, False, "auto", False),
    ],
)
def test_speedup_takes_a_sparse_gemm_only_if_measured_or_forced(
    entry, fp8, backend, is_sparse, c_calls, force
):
    force(entry)
    gemms = planned("auto+wgrad", fp8, backend)
    assert gemms.is_sparse == is_sparse
    assert [gemm.fp8 for gemm in gemms[:3]] == [bool(fp8)] * 3


@pytest.mark.parametrize(
    ("entry", "recipe", "message"),
    [
        (AMPERE, "speedup", "FP8 needs an Ada, Hopper or Blackwell GPU, not the Ampere GPU. Leave"),
        (ADA, "sparse", "2:4 FP8 needs a Hopper GPU, and the Ada GPU .* recipe='speedup'"),
        (BLACKWELL, "prune", "2:4 FP8 needs a Hopper GPU"),
        (BLACKWELL, None, "2:4 FP8 needs a Hopper GPU"),
    ],
)
def test_a_gemm_that_the_gpu_lacks_is_refused_before_the_model_changes(
    entry, recipe, message, c_calls, force
):
    force(entry)
    model = models.llama()
    optimizer = models.standing_still(model.parameters())
    with pytest.raises(RuntimeError, match=message):
        Sparse24Session(model, optimizer, total_steps=100, recipe=recipe, fp8="all").start()
    assert not any(isinstance(module, Sparse24Linear) for module in model.modules())
    with pytest.raises(RuntimeError, match=message):
        planned(None, "all")


def llama(has_adapters):
    model = models.llama(hidden_size=64, intermediate_size=192, attention_bias=True)
    if not has_adapters:
        return model
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def train(model, folder, device, **options):
    """Two steps that change no weight. Gives the callback, the loss and the last gradients."""
    gradients = {}
    for name, parameter in model.to(device).named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad, name=name: gradients.update({name: grad.clone()}))
    callback = Sparse24TrainerCallback(**options)
    arguments = {"max_steps": 2, "bf16": True, "logging_steps": 1}
    trainer = models.hf_trainer(
        model, [callback], folder, device, models.standing_still, **arguments
    )
    loss = trainer.train().training_loss
    return callback, loss, torch.cat([gradients[name].flatten() for name in sorted(gradients)])


@pytest.fixture
def launches(monkeypatch):
    """Starts to note the words of each launch, by its operation."""

    def start():
        noted, run = {}, kernels.run

        def noting(code, device, buffers):
            words = iter(array("q", code))
            while operation := next(words):
                count, _ = next(words), next(words)
                fields = [next(words) for _ in range(count)]
                noted.setdefault(Operation(operation), []).append(fields)
            run(code, device, buffers)

        monkeypatch.setattr(kernels, "run", noting)
        return noted

    return start


def assert_dense_and_fused(callback, launches, fp8):
    assert not launches.keys() & SPARSE
    assert {Operation.ACTIVATE, Operation.LOG_SUM_EXP, Operation.LOSS_GRADIENT} <= launches.keys()
    # cuBLASLt's FP8 on Ada and Blackwell: no transposed operand, and no bias on an fp32 result.
    dtypes, found = {code: dtype for dtype, code in kernels.CODES.items()}, set()
    for fields in launches[Operation.DENSE_GEMM]:
        left, right, out = (dtypes[fields[place]] for place in (6, 11, 14))
        if left.itemsize == 1:
            assert (fields[5], fields[10], right) == (0, 0, torch.float8_e4m3fn)
            assert out.itemsize == 2 or not fields[15]
            found.add(left)
    assert found == ({torch.float8_e4m3fn, torch.float8_e5m2} if fp8 else set())
    layers = callback.report().converted
    assert {(layer.dense_fp8, layer.calls) for layer in layers} == {(bool(fp8), 0)}
    assert {layer.fusion for layer in layers if ".mlp." in layer.name} == {"fused"}
    assert callback.stats["sp24/sparse_flops"] == 0


ROUTES = pytest.mark.parametrize(
    ("entry", "fp8", "has_adapters"),
    [(ADA, "all", False), (BLACKWELL, "all", True), (AMPERE, False, False)],
    ids=["Ada", "Blackwell with LoRA", "Ampere"],
)


@ROUTES
def test_a_trainer_launches_only_what_the_gpu_has(
    entry, fp8, has_adapters, tmp_path, c_calls, force, launches, monkeypatch, recwarn, capsys
):
    force(entry)
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 0)
    noted = launches()
    callback, *_ = train(llama(has_adapters), tmp_path, "cpu", recipe="speedup", fp8=fp8)
    assert_dense_and_fused(callback, noted, fp8)
    assert not any("portable" in str(warning.message) for warning in recwarn)
    assert "2:4 gradients" not in capsys.readouterr().out


@needs_hopper
@pytest.mark.gpu
@ROUTES
def test_the_route_of_another_gpu_agrees_with_the_reference(
    entry, fp8, has_adapters, tmp_path, force, launches
):
    force(entry)
    model = llama(has_adapters)
    plain = {"recipe": "dense", "fp8": fp8, "backend": "reference"}
    _, expected_loss, expected = train(copy.deepcopy(model), tmp_path, "cuda", **plain)
    noted = launches()
    callback, loss, found = train(model, tmp_path, "cuda", recipe="speedup", fp8=fp8)
    assert_dense_and_fused(callback, noted, fp8)
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    # A gradient that differs in its last bit may round to another value of e5m2, a quarter away.
    assert relative_error(found, expected) < (0.08 if fp8 else 0.02)
