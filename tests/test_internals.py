"""Each private name of another library still exists, and means what we take it to.

The layouts of FSDP, ZeRO and tensor parallelism are tested by real runs, in `tests/distributed`.
"""

import ast
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import _common_utils as fsdp1
from torch.distributed.tensor import Replicate, Shard, placement_types
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sp24.conversion.structure import clean_name
from lightning_sp24.internals import deepspeed, huggingface, pytorch, sharding
from lightning_sp24.tensor import subclass
from lightning_sp24.training.model_calls import unwrapped

NEED_CUDA = {"current_device", "current_stream"}


def test_every_private_function_of_torch_is_found():
    missing = {name for name, value in vars(pytorch).items() if "<locals>" in repr(value)[:40]}
    assert missing <= (set() if torch.version.cuda else NEED_CUDA)
    assert pytorch.reserved_sms.__name__ != "<lambda>"


def test_every_handled_operator_exists():
    for name in subclass._HANDLERS:
        packet, _, overload = name.partition(".")
        assert getattr(getattr(torch.ops.aten, packet), overload or "default").name()[6:] == name


def test_the_package_imports_without_them_and_names_the_one_that_it_misses():
    program = """
import torch
del torch._C._get_sm_carveout_experimental, torch._C._dynamo.guards._empty_strided_cuda
import lightning_sp24
from lightning_sp24.internals import pytorch
assert pytorch.reserved_sms() is None
pytorch.empty_strided()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"RuntimeError: .* needs torch\S+_empty_strided_cuda", result.stderr)


def test_torch_tells_what_is_watching():
    def state():
        flags = pytorch.dispatch_modes(), pytorch.is_under_functorch(), pytorch.is_jit_tracing()
        return [*map(bool, flags), pytorch.graph_task() != -1].index(True)

    def note(x):
        seen.append(state())
        return x

    seen, x = [], torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="True"):
        state()
    with TorchDispatchMode():
        note(None)
    torch.func.vmap(note)(x)
    torch.jit.trace(note, x, check_trace=False)
    x.register_hook(note)
    x.sum().backward()
    assert seen == [0, 1, 2, 3]


def test_a_module_is_called_through_its_compiled_call():
    layer = nn.Linear(2, 2)
    layer.compile(backend="eager")
    assert callable(vars(layer)[pytorch.COMPILED_CALL])
    vars(layer)[pytorch.COMPILED_CALL] = lambda x: "ours"
    assert layer(None) == "ours"


def test_the_hooks_of_a_call_are_where_we_look():
    layer, module = nn.Linear(2, 2), nn.modules.module
    kinds = "forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"
    for kind, hooks in zip(kinds, pytorch.CALL_HOOKS, strict=True):
        with getattr(layer, f"register_{kind}")(print):
            assert list(vars(layer)[hooks].values()) == [print]
        assert vars(module)[f"_global{hooks}"] == {}
    plain_call = inspect.getsource(nn.Module._call_impl).partition("return forward_call(")[0]
    assert set(re.findall(r"self\.(_\w+_hooks)", plain_call)) == set(pytorch.CALL_HOOKS)


def test_wrappers_hold_a_module_under_the_names_that_we_drop():
    model = nn.Sequential(nn.Linear(2, 2))
    wrapped = nn.Sequential(torch.compile(checkpoint_wrapper(model), backend="eager"))
    assert clean_name([*dict(wrapped.named_modules())][-1]) == "0.0"
    assert fsdp1.FSDP_WRAPPED_MODULE in pytorch.WRAPPED_MODULES
    compiled = torch.compile(model, backend="eager")
    assert unwrapped(Fabric(accelerator="cpu").setup(compiled)) is model


def test_a_scaler_leaves_its_scale_to_a_fused_optimizer():
    parameter, seen = nn.Parameter(torch.ones(2)), []
    optimizer, scaler = torch.optim.SGD([parameter], fused=True), torch.amp.GradScaler("cpu", 8)
    optimizer.register_step_pre_hook(lambda *_: seen.append(pytorch.grad_scale(optimizer)))
    scaler.scale(parameter.sum()).backward()
    scaler.step(optimizer)
    assert (seen, parameter.grad.tolist(), pytorch.grad_scale(optimizer)) == ([8], [1, 1], None)


def test_shards_and_flat_slices_are_recognised():
    strided = placement_types._StridedShard(0, split_factor=2)
    assert [sharding.blocks(placement) for placement in (Shard(0), strided)] == [1, 2]
    assert list(map(sharding.is_shard, (Shard(0), strided, Replicate()))) == [True, True, False]
    parameter = nn.Parameter(torch.ones(2))
    assert not sharding.is_flattened(parameter)
    fsdp1._set_fsdp_flattened(parameter)
    assert sharding.is_flattened(parameter)


def test_an_offloaded_module_is_recognised():
    layer = nn.Linear(2, 2)
    assert not huggingface.is_dispatched(layer)
    assert huggingface.is_dispatched(accelerate.cpu_offload(layer, "cpu"))


def source_of(package, *folders):
    root = Path(importlib.util.find_spec(package).origin).parent
    return "".join(path.read_text() for folder in folders for path in root.glob(folder))


def test_transformers_still_sets_what_we_read():
    source = source_of("transformers", "integrations/*.py", "distributed/*.py")
    assert "._is_expert_parallel = " in source or transformers.__version__.startswith("5.17")
    assert "def tp_forward(" in source
    assert huggingface.HAS_OUTPUT_HOOKS in source_of("transformers", "utils/output*.py")
    assert transformers.PreTrainedModel._hf_peft_config_loaded is False
    assert callable(transformers.Trainer._save_optimizer_and_scheduler)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_still_has_each_setting_that_we_read():
    calls = [
        node for node in ast.walk(ast.parse(inspect.getsource(deepspeed))) if type(node) is ast.Call
    ]
    names = {
        argument.value
        for call in calls
        if getattr(call.func, "id", "") in ("setting", "getattr", "hasattr")
        for argument in call.args
        if isinstance(getattr(argument, "value", None), str)
    }
    assert {"backup_optimizer", "autotp_size", "ds_id"} < names
    source = source_of("deepspeed", "runtime/*.py", "runtime/zero/*.py", "runtime/check*/*.py")
    defined = set(re.findall(r"(?:def |class |\.)(\w+)(?:\(| = )", source))
    assert names | {*deepspeed.OPTIMIZERS, "DeepSpeedEngine"} <= defined | {"_hp_mapping"}
    assert "._hp_mapping = " in source_of("deepspeed", "utils/*.py")
