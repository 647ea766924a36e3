"""Reading the tensors of a checkpoint one at a time, without running its code."""

import json
import pickle
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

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


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors in a file or a model folder, each with its name."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a local file or model folder.")
    names: set[str] = set()
    for file in _weight_files(path) if path.is_dir() else _shards(path):
        read = _read_safetensors if file.suffix == ".safetensors" else _read_torch
        for name, tensor in read(file):
            if name in names:
                raise ValueError(f"{path} holds {name} more than once. Name one file.")
            names.add(name)
            yield name, tensor
    if not names:
        raise ValueError(f"{path} holds no state dict. Save `model.state_dict()`, not the model.")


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


def _read_safetensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        opened, bytes_read = safe_open(file, "pt"), 0
        if packed_format.METADATA_KEY in (opened.metadata() or {}):
            packed = packed_format.Reader(file)
            yield from ((key, packed.read(key)) for key in packed.shapes.keys() - packed.derived)
            return
        for name in opened.offset_keys():
            # Only letting go of it releases the pages that were read, but opening parses it all.
            if bytes_read > _BYTES_PER_OPENING:
                opened, bytes_read = safe_open(file, "pt"), 0
            yield name, (tensor := opened.get_tensor(name))
            bytes_read += tensor.nbytes
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged, or is not safetensors: {error}") from error


def _read_torch(file: Path) -> Iterator[tuple[str, Tensor]]:
    if not zipfile.is_zipfile(file):
        raise ValueError(
            f"{file} is damaged, is not a checkpoint, or has the format from before torch 1.6, "
            f"which cannot be read safely. {_SAVE_AGAIN}"
        )
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        if any(name.startswith("torch.distributed.") for name in named):
            raise ValueError(f"{file} holds sharded tensors. Save and inspect a full state dict.")
        with torch.serialization.safe_globals([(_Ignored, name) for name in named]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        if isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
            content = content["state_dict"]
        yield from _nested_tensors(content, (), Counter())
    except pickle.UnpicklingError as error:
        message = f"{file} cannot be read without running code from it. {_SAVE_AGAIN}"
        raise ValueError(message) from error
    except (RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged, or is not a plain checkpoint: {error}") from error


def _nested_tensors(
    value: object, keys: tuple[str, ...], visits: Counter[int]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dictionaries by their dotted paths, without an optimizer's state."""
    if isinstance(value, Tensor):
        yield ".".join(keys) or "(tensor)", value.detach()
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

    __setstate__ = __init__
