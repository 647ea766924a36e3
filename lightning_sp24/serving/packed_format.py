"""The packed file's layout, as docs/packed-format.md gives it. It is promised for good.

Nothing here knows of a model or of the kernels.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_sp24 import atomic, masks

VERSIONS = (1, 2)
"""The second adds stacks of experts. A file without any is written as the first."""
METADATA_KEY = "lightning_sp24"
VALUES, POSITIONS = ":values", ":positions"


class Matrix(NamedTuple):
    """A 2:4 weight's entry in the index."""

    outputs: int
    inputs: int
    transposed: bool
    """Whether the model holds it as [inputs, outputs]. The file never does."""
    experts: int = 0
    """How many such matrices the model stacks on a leading axis. 0 if there is no such axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts,) * bool(self.experts) + (self.outputs, self.inputs)

    @property
    def model_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.inputs, self.outputs) if self.transposed else self.shape

    @property
    def rows(self) -> int:
        return max(self.experts, 1) * self.outputs

    @property
    def groups(self) -> int:
        """The number of groups of four in each row."""
        return -(-self.inputs // 4)

    def as_entry(self) -> dict[str, int]:
        return {key: value for key, value in self._asdict().items() if key != "experts" or value}


def compress(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and positions of an [outputs, inputs] matrix that is 2:4 along its rows."""
    values, positions = masks.two_of_four(masks.in_groups(matrix))
    nibbles = (positions[..., 0] | positions[..., 1] << 2).flatten()
    low, high = F.pad(nibbles, (0, len(nibbles) % 2)).view(-1, 2).unbind(1)
    return values.flatten(1), low | high << 4


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, Matrix],
    aliases: Mapping[str, str],
    derived: list[str],
) -> None:
    """Write contiguous CPU tensors and their index. The file appears whole, or not at all."""
    index = {
        "version": 2 if any(matrix.experts for matrix in matrices.values()) else 1,
        "matrices": {name: matrix.as_entry() for name, matrix in matrices.items()},
        "aliases": aliases,
        "derived": derived,
        "crc32": {name: _checksum(tensor) for name, tensor in tensors.items()},
    }
    index["index_crc32"] = _index_checksum(index, tensors)
    with atomic.replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would let only its user read it
        try:
            save_file(dict(tensors), partial, {METADATA_KEY: json.dumps(index)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
        partial.chmod(mode)


class Reader:
    """Maps a packed file and checks all of it, so that reading a tensor cannot fail halfway."""

    matrices: dict[str, Matrix]
    aliases: dict[str, str]
    """Further names of a tied tensor, each with the name that it is stored under."""
    derived: set[str]
    """Buffers that a state dict leaves out, and that a model on the meta device lacks."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each tensor that `read` gives, as the model holds it."""
    dtypes: dict[str, torch.dtype]

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file. Name one that save_packed wrote.")
        try:
            file = safe_open(path, "pt")
            if (index := (file.metadata() or {}).get(METADATA_KEY)) is None:
                raise ValueError(
                    f"{path} was not written by save_packed. Load it as you would any checkpoint, "
                    "then call pack_for_inference(model)."
                )
            self._tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            self._check(json.loads(index))
        except SafetensorError as error:
            raise self._damaged(f"it is cut short, or is not safetensors ({error})") from error
        except (json.JSONDecodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"its index cannot be read ({error!r})") from error

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A copy of a tensor, with the zeros in place if it is a 2:4 weight."""
        if (matrix := self.matrices.get(name)) is None:
            return self._tensors[name].to(device, copy=True)
        values, pairs = self._tensors[name + VALUES].to(device), self._pairs(name, device)
        groups = values.new_zeros(matrix.rows, matrix.groups, 4)
        dense = groups.scatter_(2, pairs.long(), values.view(pairs.shape)).flatten(1)
        dense = dense[:, : matrix.inputs].unflatten(0, matrix.shape[:-1])
        return dense.mT if matrix.transposed else dense

    def _pairs(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """The two positions in each group of a 2:4 weight, as [rows, groups, 2]."""
        matrix, positions = self.matrices[name], self._tensors[name + POSITIONS].to(device)
        pairs = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], 1).view(-1, 2)
        return pairs[: matrix.rows * matrix.groups].view(matrix.rows, matrix.groups, 2)

    def _check(self, index: dict[str, Any]) -> None:
        if index["version"] not in VERSIONS:
            raise ValueError(
                f"{self.path} has version {index['version']!r} of the packed format, and this "
                f"release reads up to version {VERSIONS[-1]}. Upgrade lightning_sp24."
            )
        self.matrices = {name: Matrix(**entry) for name, entry in index["matrices"].items()}
        self.aliases, self.derived = index["aliases"], set(index["derived"])
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        if self.shapes.keys() != index["crc32"].keys():
            raise self._damaged("its tensors are not those that its index lists")
        for name, tensor in self._tensors.items():
            if _checksum(tensor) != index["crc32"][name]:
                raise self._damaged(f"{name} fails its checksum")
        for name, matrix in self.matrices.items():
            stored = self.shapes.pop(name + VALUES), self.shapes.pop(name + POSITIONS)
            expected = (matrix.rows, 2 * matrix.groups), (-(-matrix.rows * matrix.groups // 2),)
            if stored != expected or tuple(map(type, matrix)) != (int, int, bool, int):
                raise self._damaged(f"{name} does not have the shape that its index gives")
            self.shapes[name], self.dtypes[name] = matrix.model_shape, self.dtypes[name + VALUES]
            has_byte_positions = self.dtypes[name + POSITIONS] == torch.uint8
            if not (has_byte_positions and self.dtypes[name].is_floating_point):
                raise self._damaged(f"{name} has the wrong dtypes")
            if not torch.lt(*self._pairs(name).unbind(-1)).all():
                raise self._damaged(f"the positions of {name} do not ascend")
        if not set(self.aliases.values()) <= self.shapes.keys():
            raise self._damaged("it lacks a tensor that others are tied to")
        # The first releases wrote none.
        if index.pop("index_crc32", None) not in (None, _index_checksum(index, self._tensors)):
            raise self._damaged("its index fails its checksum")

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}. Copy it or save it again.")


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _index_checksum(index: Mapping[str, object], tensors: Mapping[str, Tensor]) -> int:
    """The checksum of what gives the bytes their meaning: the index, the dtypes and the shapes."""
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    return zlib.crc32(json.dumps([index, layout], sort_keys=True).encode())
