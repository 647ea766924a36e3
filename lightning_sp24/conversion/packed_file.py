"""Saving a model with its 2:4 weights compact, and loading it packed for inference."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import experts, inference, packed_format, structure
from lightning_sp24.conversion.convert import disable_fused_evaluation, sparse_layers
from lightning_sp24.conversion.packed_format import POSITIONS, VALUES, Matrix, Reader
from lightning_sp24.conversion.selection import Selection
from lightning_sp24.errors import listing, warn
from lightning_sp24.nn import packed, packed_experts
from lightning_sp24.nn.experts import GroupedExperts
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.packed import PackedLayer
from lightning_sp24.nn.packed_experts import StackMatrix
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features, is_transposed, oriented
from lightning_sp24.weights.watch import PARAMETERS

Model = TypeVar("Model", bound=nn.Module)
_Ours = SparseLayer | GroupedExperts | PackedLayer


class _Slot(NamedTuple):
    """Where a model holds a parameter or a buffer."""

    owner: Any
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)

    @property
    def is_derived(self) -> bool:
        return self.attribute in self.owner._non_persistent_buffers_set

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.tensor.is_meta else self.tensor.device


def save_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's whole state to one safetensors file, with its 2:4 weights compact.

    Those are the weights that are packed, or else those that `pack_for_inference` would pack,
    and stacks of experts. The model is not changed, and the file appears whole or not at all.
    """
    path, slots = Path(path), dict(_slots(model))
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"{path} must name a file in a folder that exists.")
    _check_saveable(model, slots)
    compact: set[nn.Module] = {it for it in model.modules() if isinstance(it, PackedLayer)}
    stacks = {_Slot(it.parent, it.attribute) for it in experts.sparse_stacks(model).values()}
    converted = {name: it for name, it in sparse_layers(model).items() if it.sp24.config.enabled}
    if not compact:
        chosen, skipped = inference.packable_layers(model)
        if not (stacks or any(isinstance(it, Stack) for it in converted.values())):
            inference.check_packable(chosen, skipped, must_be_24=False)
        compact.update(it for it in chosen.values() if not isinstance(it, Stack))
    if lost := [name for name, it in converted.items() if it not in compact]:
        raise ValueError(
            f"A file cannot hold what these converted layers compute: {listing(lost)}. Call "
            "restore(model) first."
        )

    tensors, matrices, aliases = {}, {}, {}
    first_names: dict[int, str] = {}
    storages: set[int] = set()
    for name, slot in slots.items():
        is_compact = slot.owner in compact and slot.attribute == "weight"
        first = first_names.setdefault(id(slot.owner if is_compact else slot.tensor), name)
        if first != name:
            aliases[name] = first
        elif is_compact or slot in stacks:
            matrices[name] = _describe(slot)
            matrix = _matrix(slot.owner) if is_compact else Stack(*slot).matrices.flatten(0, 1)
            values, positions = packed_format.compress(matrix)
            tensors[name + VALUES], tensors[name + POSITIONS] = values.cpu(), positions.cpu()
        else:
            tensor = slot.tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()  # safetensors refuses views of one
            tensors[name] = tensor.clone() if storage in storages else tensor
            storages.add(storage)
    derived = [name for name, slot in slots.items() if slot.is_derived]
    packed_format.write(path, tensors, matrices, aliases, derived)


def load_packed(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load what `save_packed` wrote, and return the model, packed and in evaluation mode.

    `model` has the saved one's architecture. On the meta device it gets its tensors on the CPU,
    and the dense model is never built. An error leaves it as it was.
    """
    file, slots = Reader(Path(path)), dict(_slots(model))
    sources = _match(model, slots, file, path)
    loaded: dict[str, Tensor] = {}
    dtypes: dict[str, torch.dtype] = {}
    """Of the weights that are packed."""
    stacks = {name: Stack(*slots[name]) for name, it in file.matrices.items() if it.experts}
    unpacked = _unpackable(stacks, file)
    layers = {name: it for name, it in file.matrices.items() if not it.experts}
    narrows = False
    with torch.inference_mode(False), torch.no_grad():
        # The 2:4 weights come first, as they decide whether the rest is cast.
        for name in sorted(dict.fromkeys(sources.values()), key=lambda it: it not in file.matrices):
            slot = slots[name]
            tensor, own = file.read(name, slot.device), slot.tensor.dtype
            narrows |= name in file.matrices and tensor.itemsize > 2 and own in packed.DTYPES
            tensor = tensor.to(own) if narrows else tensor
            if name in layers and tensor.dtype in packed.DTYPES:
                loaded[name], dtypes[name] = packed.pack(oriented(slot.owner, tensor)), tensor.dtype
            elif name in stacks.keys() - unpacked and tensor.dtype in packed.DTYPES:
                loaded[name] = packed_experts.pack_stack(stacks[name], tensor)
                dtypes[name] = tensor.dtype
            elif isinstance(slot.tensor, nn.Parameter):
                loaded[name] = nn.Parameter(tensor.contiguous(), slot.tensor.requires_grad)
            else:
                loaded[name] = tensor

    for name, source in sources.items():
        slot = slots[name]
        if source not in dtypes:
            setattr(slot.owner, slot.attribute, loaded[source])
        elif source in layers and not isinstance(slot.owner, PackedLayer):  # it may have two names
            packed.adopt_packed(slot.owner, loaded[source], dtypes[source])
    for names in _by_parent({name: it for name, it in stacks.items() if name in dtypes}):
        packed_experts.adopt_packed({stacks[it]: loaded[it] for it in names}, dtypes[names[0]])
    disable_fused_evaluation(model)
    inference.warn_of_unpacked_experts(unpacked)
    if wide := [name for name in file.matrices if name not in dtypes and name not in unpacked]:
        warn(
            f"Only bf16 and fp16 can be packed, so these {loaded[wide[0]].dtype} weights are "
            f"loaded dense, with their zeros: {listing(wide, 3)}. To round and pack them, load "
            "into a bf16 or fp16 model."
        )
    if stranded := list(_plain_meta_tensors(model)):
        warn(
            f"These tensors are neither parameters nor buffers, so they are still on the meta "
            f"device: {listing(stranded, 3)}. Build the model on a real one."
        )
    return model.eval()


def _unpackable(stacks: Mapping[str, Stack], file: Reader) -> dict[str, str]:
    """With a reason for each."""
    reasons: dict[str, str] = {}
    for names in _by_parent(stacks):
        stack = stacks[names[0]]
        why = inference.ALONE if len(names) < 2 else inference.stack_obstacle(stack)
        if len({file.stored_dtype(it) for it in names}) > 1:
            why = inference.MIXED
        if why := why or experts.obstacle(stack):
            reasons |= dict.fromkeys(names, why)
    return reasons


def _by_parent(stacks: Mapping[str, Stack]) -> Iterable[list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, stack in stacks.items():
        names.setdefault(stack.parent, []).append(name)
    return names.values()


def _slots(model: nn.Module) -> Iterator[tuple[str, _Slot]]:
    """A state dict would unpack every weight, and leave out the derived buffers."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        names = [
            name for name, it in (module._parameters | module._buffers).items() if it is not None
        ]
        if isinstance(module, StackMatrix):
            name = f"{prefix.rpartition('.')[0]}.{module.attribute}".lstrip(".")
            yield structure.clean_name(name), _Slot(module, "weight")
            continue
        if isinstance(module, PackedLayer):
            names = ["weight", *(name for name in names if name != "packed")]
        for name in names:
            yield structure.clean_name(f"{prefix}.{name}" if prefix else name), _Slot(module, name)


def _describe(slot: _Slot) -> Matrix:
    """A linear layer's weight, or a stack."""
    if isinstance(it := slot.owner, StackMatrix):
        return Matrix(
            it.out_features // it.experts, it.in_features, it.stack_is_transposed, it.experts
        )
    if slot.attribute == "weight":
        inputs, outputs = features(slot.owner)
        return Matrix(outputs, inputs, is_transposed(slot.owner))
    count, outputs, inputs = (stack := Stack(*slot)).matrices.shape
    return Matrix(outputs, inputs, stack.is_transposed, count)


def _matrix(layer: Any) -> Tensor:
    if isinstance(layer, PackedLayer):
        return oriented(layer, layer.dense_weight())
    dense: Any = layer.to_dense() if isinstance(layer, SparseLayer) else layer
    return oriented(layer, dense.weight.detach())


def _check_saveable(model: nn.Module, slots: Mapping[str, _Slot]) -> None:
    if absent := [name for name, slot in slots.items() if slot.tensor.is_meta]:
        raise ValueError(f"These tensors are on the meta device; load them: {listing(absent, 3)}.")
    unusual = [
        name
        for name, slot in slots.items()
        if not isinstance(slot.owner, PackedLayer)
        and (type(slot.tensor) not in (*PARAMETERS, Tensor) or slot.tensor.layout != torch.strided)
    ]
    unusual += [name or "the model" for name, it in model.named_modules() if _has_own_state(it)]
    if unusual:
        raise ValueError(
            f"A packed file holds plain parameters and buffers, and these are sharded, quantized "
            f"or have other state: {listing(unusual, 3)}. Save the model's state dict instead."
        )


def _has_own_state(module: nn.Module) -> bool:
    cls = module.dense_class if isinstance(module, _Ours) else type(module)
    methods = "get_extra_state", "_save_to_state_dict"
    return any(getattr(cls, name) is not getattr(nn.Module, name) for name in methods)


def _match(
    model: nn.Module, slots: Mapping[str, _Slot], file: Reader, path: object
) -> dict[str, str]:
    """For each of the model's tensors that is to be loaded, its name in the file."""
    if any(isinstance(it, _Ours) for it in model.modules()):
        raise ValueError("The model is converted or packed. Pass a new one, or restore(model).")
    stored = {name: name for name in file.shapes} | file.aliases
    sources, faults = {}, []
    for name, slot in slots.items():
        shape = file.shapes[stored[name]] if name in stored else None
        if shape == slot.tensor.shape and stored[name] in slots:
            sources[name] = stored[name]
        elif not slot.is_derived or slot.tensor.is_meta:
            found = "is not in the file" if shape is None else f"is {shape} in the file"
            faults.append(f"{name} {tuple(slot.tensor.shape)} {found}")
    faults += [
        f"{name} is not in the model" for name in stored.keys() - slots.keys() - file.derived
    ]
    if not faults:
        decisions = Selection("*", None).decide(model)
        weights = {(it.module, "weight") for it in decisions if it.target}
        weights |= {(it.parent, it.attribute) for pair in experts.find_stacks(model) for it in pair}
        faults = [
            f"{name} is not the weight of a plain, untied linear layer or stack of experts"
            for name, matrix in file.matrices.items()
            if slots.get(name) not in weights or _describe(slots[name]) != matrix
        ]
    if faults:
        raise ValueError(
            f"{path} was saved from another architecture: {listing(sorted(faults), 3)}. Build the "
            "model from the class and configuration of the saved one."
        )
    return sources


def _plain_meta_tensors(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                yield f"{prefix}.{name}".lstrip(".")
