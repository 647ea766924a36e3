"""The tensors, models, packed files, reports and callbacks that a release stored still work."""

import pytest
import torch

import lightning_sp24
from tests import oracle
from tests.released import cases, interface, runs
from tests.released.cases import FOLDER, NEWEST, assert_close

pickling_releases = pytest.mark.parametrize("release", cases.PICKLED_MODELS)


def each_file(by_release):
    files = [(release, name) for release, names in by_release.items() for name in names]
    return pytest.mark.parametrize(("release", "name"), files)


def unpickled(release, name):
    return torch.load(FOLDER / release / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("release", cases.TENSORS)
def test_saved_tensors(release):
    for tensor, dense, mask in torch.load(FOLDER / release / "tensors.pt", weights_only=True):
        assert isinstance(tensor, lightning_sp24.Sparse24Tensor)
        oracle.assert_same((tensor.to_dense(), tensor.mask()), (dense, mask))
        other = runs.values(dense.shape[-1], 3).bfloat16()
        torch.testing.assert_close(tensor @ other, dense @ other)


@each_file(cases.PICKLED_MODELS)
def test_a_pickled_model_trains_on(release, name):
    model = unpickled(release, name)
    assert_close(runs.train_in_a_loop(model), torch.load(FOLDER / release / f"{name}.end"))
    assert lightning_sp24.restore(model) > 0


def test_a_pickled_adapter_merges_only_into_24_weights():
    model = unpickled(NEWEST, "adapter")
    with pytest.raises(RuntimeError, match="merge_lora"):
        model.mlp[0].merge()
    before = model.mlp[0].base_layer.to_dense().weight
    merged = lightning_sp24.merge_lora(model)
    after = merged.model.mlp[0].weight
    assert 0 < merged.dropped == pytest.approx(*merged.dropped_by_layer.values())
    assert not after.equal(before)
    assert (after != 0).equal(before != 0)


def test_the_guard_in_a_pickled_peft_model_still_refuses_a_merge():
    wrapper = torch.nn.ModuleDict({"base_layer": lightning_sp24.Sparse24Linear(8, 8)})
    with pytest.raises(RuntimeError, match="merge_lora"):
        unpickled("6c134ae", "merge_guard")(wrapper)


@pickling_releases
def test_a_pickled_packed_model_runs_and_unpacks(release):
    model, output, report, packing, phases = unpickled(release, "packed")
    torch.testing.assert_close(model.mlp(runs.values(5, 8).bfloat16()), output)
    assert lightning_sp24.restore(model) == 2
    oracle.assert_same(
        model.state_dict(), cases.pruned(lambda: runs.Model().bfloat16()).state_dict()
    )
    assert [layer.name for layer in report.converted] == list(packing.packed) == ["mlp.0", "mlp.2"]
    assert "mlp" in repr(report)
    assert "packed" in repr(packing)
    assert phases == cases.MOVING


def test_pickled_packed_experts_run_and_unpack():
    block, output = unpickled(NEWEST, "packed_experts")
    rows, rounding = runs.values(1, 5, 64).bfloat16(), 0.02 * output.abs().max().item()
    torch.testing.assert_close(block(rows), output, rtol=0, atol=rounding)
    assert lightning_sp24.restore(block) == 2
    assert [stack.shape[1:] for stack in block.experts.parameters()] == [(128, 64), (64, 64)]
    torch.testing.assert_close(block(rows), output, rtol=0, atol=rounding)


@each_file(cases.PACKED_FILES)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_packed_file_loads_bit_for_bit(release, name, device):
    build = cases.PACKED_FILES[release][name]
    model, expected = build().to(device, torch.bfloat16), cases.pruned(build).bfloat16()
    model = lightning_sp24.load_packed(model, FOLDER / release / f"{name}.sp24.safetensors")
    oracle.assert_same(model.state_dict(), expected.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(runs.loss(model), runs.loss(expected), rtol=0.02, atol=0)


@pytest.mark.parametrize("kind", interface.FIELDS)
def test_a_pickled_report_keeps_its_fields_and_prints(kind):
    reports, fields = unpickled(NEWEST, "reports")
    assert interface.read(kind, reports[kind]) == fields[kind]
    assert repr(reports[kind]).startswith("lightning_sp24")


@pickling_releases
def test_a_callback_pickled_after_its_run_keeps_its_results(release):
    for callback, stats in unpickled(release, "callbacks"):
        assert callback.stats == stats
        (layer,) = callback.report().converted
        assert layer.name.endswith("mlp.0")
        assert callback.plot().axes
        if release == NEWEST:
            assert str(callback.summary().step_seconds) in repr(callback.summary())
