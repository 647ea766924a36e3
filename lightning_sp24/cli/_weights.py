"""Listing the tensors of a checkpoint without reading their values or running its code."""

import functools
import json
import pickle
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_sp24.errors import listing
from lightning_sp24.serving import packed_format

# In order of preference. A Trainer's folder holds its optimizer and arguments too.
_WEIGHT_FILES = (
    "*.safetensors.index.json",
    "model.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
    "*.safetensors",
)
_TORCH_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_SAVE_AGAIN = "If you trust it, load it yourself and save its state dict alone."
_BYTES_PER_OPENING = 1 << 28
_DEEPEST, _MOST_VISITS = 100, 1000  # a pickle's dictionaries can share and contain each other


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """The model's tensors in a file or a model folder, by name, in their stored order."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a local file or model folder.")
    files = _weight_files(path) if path.is_dir() else _shards(path)
    tensors: dict[str, StoredTensor] = {}
    reader = _Reader()
    for file in files:
        is_safetensors = file.suffix == ".safetensors"
        found = _list_safetensors(file, reader) if is_safetensors else _list_torch(file)
        if repeated := found.keys() & tensors.keys():
            raise ValueError(f"{path} holds {min(repeated)} in several files. Name one file.")
        tensors |= found
    if not tensors:
        raise ValueError(f"{path} holds no state dict. Save `model.state_dict()`, not the model.")
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    for pattern in _WEIGHT_FILES:
        if found := sorted(folder.glob(pattern)):
            return [shard for file in found for shard in _shards(file)]
    if any(folder.glob("*.distcp")):
        raise ValueError(
            f"{folder} is a distributed checkpoint. Join it first: `python -m "
            f"torch.distributed.checkpoint.format_utils dcp_to_torch {folder} joined.pt`."
        )
    others = sorted(file.name for file in folder.iterdir() if file.suffix in _TORCH_SUFFIXES)
    advice = f"Name one of its files: {', '.join(others)}." if others else "Is it a model folder?"
    raise FileNotFoundError(f"{folder} has no safetensors file or pytorch_model.bin. {advice}")


def _shards(file: Path) -> list[Path]:
    """The files that an index names, or else the file itself."""
    if not file.name.endswith(".index.json"):
        return [file]
    try:
        names = set(json.loads(file.read_bytes())["weight_map"].values())
        shards = [file.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged: it has no readable 'weight_map'.") from error
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{file} names shards that are missing: {listing(missing)}.")
    return shards


class _Reader:
    """Keeps a safetensors file open, as opening parses the entries of all its tensors."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._opened: Any = None
        self._bytes_read = 0

    def load(self, file: Path, name: str) -> Tensor:
        # Only letting go of it releases the pages that were read.
        if file != self._file or self._bytes_read > _BYTES_PER_OPENING:
            self._file, self._opened, self._bytes_read = file, safe_open(file, "pt"), 0
        tensor = self._opened.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor


def _list_safetensors(file: Path, reader: _Reader) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, "pt") as stored:
            if packed_format.METADATA_KEY in (stored.metadata() or {}):
                return _list_packed(file)
            shapes = {name: stored.get_slice(name).get_shape() for name in stored.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged, or is not safetensors: {error}") from error
    return {
        name: StoredTensor(tuple(shape), functools.partial(reader.load, file, name))
        for name, shape in shapes.items()
    }


def _list_packed(file: Path) -> dict[str, StoredTensor]:
    reader = packed_format.Reader(file)
    return {
        name: StoredTensor(shape, functools.partial(reader.read, name))
        for name, shape in reader.shapes.items()
        if name not in reader.derived
    }


def _list_torch(file: Path) -> dict[str, StoredTensor]:
    if not zipfile.is_zipfile(file):
        raise ValueError(
            f"{file} is damaged, is not a checkpoint, or has the format from before torch 1.6, "
            f"which cannot be read safely. {_SAVE_AGAIN}"
        )
    try:
        content = _load_without_code(file)
        if isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
            content = content["state_dict"]
        return dict(_nested_tensors(content, (), Counter()))
    except pickle.UnpicklingError as error:
        message = f"{file} cannot be read without running code from it. {_SAVE_AGAIN}"
        raise ValueError(message) from error
    except (RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged, or is not a plain checkpoint: {error}") from error


def _nested_tensors(
    value: object, keys: tuple[str, ...], visits: Counter[int]
) -> Iterator[tuple[str, StoredTensor]]:
    """The tensors in nested dictionaries by their dotted paths, without an optimizer's state."""
    if isinstance(value, Tensor):
        yield ".".join(keys) or "(tensor)", StoredTensor(tuple(value.shape), value.detach)
    elif isinstance(value, Mapping) and "param_groups" not in value:
        visits[id(value)] += 1
        if len(keys) > _DEEPEST or visits[id(value)] > _MOST_VISITS:
            raise RecursionError("its dictionaries nest or recur without end. Save a state dict.")
        for key, entry in value.items():
            yield from _nested_tensors(entry, (*keys, str(key)), visits)


class _Ignored:
    """An inert replacement for every class that a checkpoint names, such as a hyperparameter's."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _load_without_code(file: Path) -> object:
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if any(name.startswith("torch.distributed.") for name in named):
        raise ValueError(f"{file} holds sharded tensors. Save a full state dict, and inspect that.")
    replacements: list[Any] = [(_Ignored, name) for name in named]
    with torch.serialization.safe_globals(replacements):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
