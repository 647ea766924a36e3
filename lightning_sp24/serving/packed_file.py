"""Saving a model with its 2:4 weights compact, and loading it packed for inference."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_sp24 import atomic
from lightning_sp24.conversion import experts, structure
from lightning_sp24.conversion.convert import disable_fused_evaluation, sparse_layers
from lightning_sp24.conversion.selection import Decision
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals import huggingface
from lightning_sp24.nn.experts import GroupedExperts
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.serving import inference, joining, packed_folder
from lightning_sp24.serving.packed import DTYPES, PackedLayer
from lightning_sp24.serving.packed_experts import StackMatrix
from lightning_sp24.serving.packed_format import Contents, Matrix, Reader
from lightning_sp24.weights.stack import Stack, parent_of
from lightning_sp24.weights.store import is_transposed, oriented

Model = TypeVar("Model", bound=nn.Module)
_Ours = SparseLayer | GroupedExperts | PackedLayer


class _Slot(NamedTuple):
    """Where a model holds a parameter or a buffer."""

    module: Any
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_derived(self) -> bool:
        return self.attribute in self.module._non_persistent_buffers_set


def save_packed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's whole state, with its 2:4 weights compact, and leave the model unchanged.

    Those are the weights that are packed, or else those that `pack_for_inference` would pack,
    and stacks of experts. A save that fails leaves what was there before.

    Args:
        path: One safetensors file to write. For a transformers model it may be a folder that
            exists, which `from_pretrained` then loads after `import lightning_sp24.huggingface`.
    """
    path = Path(path)
    if path.is_dir():
        packed_folder.write(structure.uncompiled(model), path, contents(model))
    elif path.parent.is_dir():
        with atomic.replacing(path) as partial:
            next(contents(model, shards=False)).write(partial)
    else:
        raise FileNotFoundError(f"{path} must name a folder that exists, or a file in one.")


def contents(model: nn.Module, shards: bool = True, fp8: bool = False) -> Iterator[Contents]:
    """Yield what each file of the model holds, so that the CPU needs room for only one.

    With `fp8`, every compact 16-bit weight is stored as if it had been packed in FP8.
    """
    slots = _slots(model)
    if absent := [name for name, slot in slots.items() if slot.tensor.is_meta]:
        raise ValueError(f"These tensors are on the meta device; load them: {listing(absent, 3)}.")
    compact, divisors = _compact_slots(model), huggingface.divisors(model)
    tied_names = defaultdict(list)
    for name, slot in slots.items():
        tied_names[slot if slot in compact else id(slot.tensor)].append(name)
    file, storages = Contents(), set[int]()
    for name, *aliases in tied_names.values():
        if shards and file.nbytes >= packed_folder.SHARD_BYTES:
            yield file
            file = Contents()
        file.aliases |= dict.fromkeys(aliases, name)
        file.derived += [known_as for known_as in (name, *aliases) if slots[known_as].is_derived]
        if (slot := slots[name]) in compact:
            entry, matrix = _matrix(slot)
            is_fp8 = isinstance(slot.module, PackedLayer) and slot.module.is_fp8
            if is_fp8 or (fp8 and matrix.dtype in DTYPES):
                entry = entry._replace(fp8_of=str(matrix.dtype))
            file.add_matrix(name, entry, matrix)
        else:
            tensor = slot.tensor.detach().cpu().contiguous()
            tensor = tensor * divisors[slot] if slot in divisors else tensor
            storage = tensor.untyped_storage().data_ptr()  # safetensors refuses views of one
            file.add(name, tensor.clone() if storage in storages else tensor)
            storages.add(storage)
    yield file


def load_packed(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load the file or folder that `save_packed` wrote, and pack its 2:4 weights.

    `model` has the saved one's architecture, and is returned in evaluation mode. On the meta
    device it gets its tensors on the CPU. A file that is refused leaves it as it was.
    """
    if any(isinstance(module, _Ours) for module in model.modules()):
        raise ValueError("The model is converted or packed. Pass a new one, or restore(model).")
    loader, modules = _Loader(model, Reader(Path(path))), list(model.modules())
    done: set[nn.Module] = set()
    for module in (module for module in modules if module not in done):
        # One dense layer at a time, unless a hook has to see all those below its module.
        hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
        is_hooked = hooks or _overrides(module, "_load_from_state_dict")
        group = [part for part in (module.modules() if is_hooked else [module]) if part not in done]
        done.update(group)
        for part in group:
            loader.fill(part)
        if is_hooked:  # the file has the tensors as they are held, and hooks take the saved form
            module.load_state_dict(module.state_dict())
        for part in group:
            loader.pack(part, (loader.sources.get(slot, "") for slot in _own_slots(part)))
    loader.finish()
    return model.eval()


class Packer:
    """Packs a model while it loads, so that it ends as `pack_for_inference` would leave it."""

    def __init__(self, model: nn.Module, file: Reader) -> None:
        self._model, self.file = model, file
        self._left: dict[str, str] = {}
        self.decisions: dict[nn.Module, list[Decision]] = defaultdict(list)
        """The decision for each linear layer, and those for each module of experts' stacks."""
        for decision in inference.decide(model):
            self.decisions[parent_of(decision.module)].append(decision)

    def pack(self, module: nn.Module, sources: Iterable[str]) -> None:
        """Pack the module if it can be, and if it was read from `sources` that are compact."""
        if not (entries := list(filter(None, map(self.file.matrices.get, sources)))):
            return
        chosen, skipped = inference.choose(self.decisions[module])
        for name, layer in chosen.items():
            if layer.weight.dtype not in DTYPES:
                skipped[name] = f"{layer.weight.dtype}, and only bf16 and fp16 can be packed"
        if not skipped:
            inference.pack_module(module, all(entry.fp8_of for entry in entries))
        self._left |= skipped

    def finish(self) -> None:
        packed_folder.forget_folder(self._model)
        joining.join(self._model)
        disable_fused_evaluation(self._model)
        if self._left:
            warn(
                "These 2:4 layers or experts take their full memory and time, as they are loaded "
                f"dense, with their zeros: {inference.explain(self._left)}."
            )


class _Loader(Packer):
    """Checks that a file fits a model, and then puts its tensors there, a module at a time."""

    def __init__(self, model: nn.Module, file: Reader) -> None:
        slots = _slots(model)
        self._computed = huggingface.computed_buffers(model) | {
            slot: slot.tensor
            for slot in slots.values()
            if slot.is_derived and not slot.tensor.is_meta
        }
        blank = (name for name, slot in slots.items() if slot.is_derived)
        blank = (name for name in blank if slots[name] not in self._computed)
        if stranded := [*_plain_meta_tensors(model), *blank]:
            raise ValueError(
                f"These tensors are on the meta device, and only the model can compute them: "
                f"{listing(stranded, 3)}. Build it on a real device, or under "
                "accelerate.init_empty_weights(), which leaves out only the parameters."
            )
        super().__init__(model, file)
        self.sources = self._match(slots)
        self._dtypes = _dtypes(model, slots, file)
        self._divisors = huggingface.divisors(model)
        self._created: dict[str, Tensor] = {}  # so that what the file ties stays tied

    def fill(self, module: nn.Module) -> None:
        for slot in _own_slots(module):
            target, source, dtype = slot.tensor, self.sources.get(slot, ""), self._dtypes[slot]
            with torch.inference_mode(False):  # so that the model can be trained
                values = self._computed.get(slot)
                if values is None:
                    values = self.file.read(source, "cpu" if target.is_meta else target.device)
                if slot in self._divisors:
                    values /= self._divisors[slot]
                values = values.to(dtype)
                if target.is_meta and isinstance(target, nn.Parameter):
                    values = nn.Parameter(values.contiguous(), target.requires_grad)
            if target.is_meta:
                is_shareable = source and source not in self.file.matrices
                setattr(*slot, self._created.setdefault(source, values) if is_shareable else values)
            elif target.dtype != dtype:
                target.data = values.contiguous()
            elif values is not target:
                target.detach().copy_(values)

    def _match(self, slots: Mapping[str, _Slot]) -> dict[_Slot, str]:
        """For each of the model's tensors that is to be read, its name in the file."""
        file, sources = self.file, {}
        first_sources: dict[int, str] = {}
        unknown = (file.shapes.keys() | file.aliases.keys()) - slots.keys() - file.derived
        faults = [f"{name} is not in the model" for name in unknown]
        for name, slot in slots.items():
            if slot in self._computed:
                continue
            source = file.aliases.get(name, name)
            if (shape := file.shapes.get(source)) != slot.tensor.shape:
                found = "is not in the file" if shape is None else f"is {shape} in the file"
                faults.append(f"{name} {tuple(slot.tensor.shape)} {found}")
                continue
            sources[slot] = first = first_sources.setdefault(id(slot.tensor), source)
            if first != source and not file.read(first).equal(file.read(source)):
                faults.append(f"{name} is tied to {first}, and differs from it in the file")
            if source in file.matrices and slot.module not in self.decisions:
                faults.append(f"{name} is not the weight of a linear layer or a stack of experts")
        if faults:
            raise ValueError(
                f"{file.path} was saved from another architecture: {listing(sorted(faults), 3)}. "
                "Build the model from the class and configuration of the saved one."
            )
        return sources


def _dtypes(model: nn.Module, slots: Mapping[str, _Slot], file: Reader) -> dict[_Slot, torch.dtype]:
    """The dtype that each of the model's tensors is loaded in.

    A 16-bit model keeps its own, but narrows nothing that a 16-bit file holds wider. A wider model
    could not be packed, so it takes the file's, as does one on the meta device.
    """
    stored = {
        name: file.dtypes.get(file.aliases.get(name, name), slots[name].tensor.dtype)
        for name in slots
    }
    parameters = [name for name, slot in slots.items() if slot.attribute in slot.module._parameters]
    file_halves = {stored[name] for name in parameters} & {*DTYPES}
    model_halves = {slots[name].tensor.dtype for name in parameters} & {*DTYPES}
    dtypes, kept = {}, huggingface.kept_in_fp32(model, model_halves)
    for name, slot in slots.items():
        in_model, is_meta = slot.tensor.dtype, slot.tensor.is_meta
        if model_halves and not file_halves:
            keeps_own = not (is_meta and any(f".{part}." in f".{name}." for part in kept))
        elif slot.is_derived:
            keeps_own = model_halves == file_halves or (bool(model_halves) and not is_meta)
        else:
            is_as_wide = in_model.itemsize >= stored[name].itemsize
            keeps_own = bool(model_halves) and not is_meta and is_as_wide
        dtypes[slot] = in_model if keeps_own else stored[name]
    return dtypes


def _own_slots(module: nn.Module) -> list[_Slot]:
    tensors = module._parameters | module._buffers
    return [_Slot(module, name) for name, tensor in tensors.items() if tensor is not None]


def _slots(model: nn.Module) -> dict[str, _Slot]:
    """Every tensor by its name. A state dict would unpack weights, and lack derived buffers."""
    slots, unusual = {}, []
    for prefix, module in model.named_modules(remove_duplicate=False):
        if _overrides(module, "get_extra_state", "set_extra_state", "_save_to_state_dict"):
            unusual.append(prefix or "the model")
        own = {slot.attribute: slot for slot in _own_slots(module)}
        if isinstance(module, StackMatrix):
            prefix, own = prefix.rpartition(".")[0], {module.attribute: _Slot(module, "weight")}
        elif isinstance(module, PackedLayer):
            del own["packed"]
            own.pop("packed_scales", None)
            own["weight"] = _Slot(module, "weight")
        for attribute, slot in own.items():
            slots[name := structure.clean_name(f"{prefix}.{attribute}".lstrip("."))] = slot
            tensor = slot.tensor
            is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
            if not (is_plain or isinstance(module, PackedLayer)):
                unusual.append(name)
    if unusual:
        raise ValueError(
            f"A packed file holds plain parameters and buffers, and these are sharded, quantized "
            f"or have other state: {listing(unusual, 3)}. Use the model's state dict instead."
        )
    return slots


def _compact_slots(model: nn.Module) -> set[_Slot]:
    """The weights to store compact. Raises if the file would not compute as the model does."""
    layers: set[nn.Module] = {layer for layer in model.modules() if isinstance(layer, PackedLayer)}
    stacks = experts.sparse_stacks(model).values()
    candidates = sparse_layers(model).items()
    converted = {name: layer for name, layer in candidates if layer.sp24.gemms.forward.sparse}
    if not layers:
        chosen, skipped = inference.choose(inference.decide(model))
        if not (stacks or any(isinstance(layer, Stack) for layer in converted.values())):
            inference.check_packable(chosen, skipped, must_be_24=False)
        layers = {layer for layer in chosen.values() if not isinstance(layer, Stack)}
    if lost := [name for name, layer in converted.items() if layer not in layers]:
        raise ValueError(
            f"A file cannot hold what these converted layers compute: {listing(lost)}. Call "
            "restore(model) first."
        )
    weights = {_Slot(layer, "weight") for layer in layers}
    return weights | {_Slot(stack.parent, stack.attribute) for stack in stacks}


def _matrix(slot: _Slot) -> tuple[Matrix, Tensor]:
    """A 2:4 weight's entry in the index, and its values as [experts * outputs, inputs]."""
    layer = slot.module
    weight = layer.dense_weight() if isinstance(layer, PackedLayer) else slot.tensor
    if isinstance(layer, StackMatrix):
        outputs, inputs = layer.out_features // layer.experts, layer.in_features
        return Matrix(outputs, inputs, layer.stack_is_transposed, layer.experts), weight
    if slot.attribute != "weight":
        count, outputs, inputs = (stack := Stack(*slot)).matrices.shape
        return Matrix(outputs, inputs, stack.is_transposed, count), stack.matrices.flatten(0, 1)
    masked: Any = layer.to_dense().weight if isinstance(layer, SparseLayer) else weight
    matrix = oriented(layer, masked.detach())
    return Matrix(len(matrix), matrix.shape[1], is_transposed(layer)), matrix


def _plain_meta_tensors(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                yield f"{prefix}.{name}".lstrip(".")


def _overrides(module: nn.Module, *methods: str) -> bool:
    cls = module.dense_class if isinstance(module, _Ours) else type(module)
    return any(getattr(cls, name) is not getattr(nn.Module, name) for name in methods)
