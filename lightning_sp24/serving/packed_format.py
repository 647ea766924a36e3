"""The packed file's layout, as docs/packed-format.md gives it. It is promised for good.

Nothing here knows of a model or of the kernels.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends.base import FP8_FORWARD
from lightning_sp24.serving import row_scaling

VERSIONS = (1, 2, 3)
"""The second adds stacks of experts, and the third FP8. A file has the first that can hold it."""
METADATA_KEY = "lightning_sp24"
VALUES, POSITIONS, SCALES = ":values", ":positions", ":scales"
FILE_NAME = "model.sp24.safetensors"
"""The packed file of a model folder. If there are shards, their list has `LIST_SUFFIX` added."""
LIST_SUFFIX = ".index.json"
_FLOATS = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


class Matrix(NamedTuple):
    """A 2:4 weight's entry in the index."""

    outputs: int
    inputs: int
    transposed: bool
    """Whether the model holds it as [inputs, outputs]. The file never does."""
    experts: int = 0
    """How many such matrices the model stacks on a leading axis. 0 if there is no such axis."""
    fp8_of: str = ""
    """If its values are FP8, the name of the dtype that they stand for."""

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

    @property
    def version(self) -> int:
        return 3 if self.fp8_of else 2 if self.experts else 1

    def as_entry(self) -> dict[str, object]:
        optional = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value or key not in optional}


@dataclass
class Contents:
    """What one file holds: contiguous CPU tensors, and the entries of their index."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names of a tied tensor, each with the name that it is stored under."""
    derived: list[str] = field(default_factory=list)
    """Buffers that a state dict leaves out. A load takes only their dtypes."""
    nbytes: int = 0

    def add(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor.cpu()
        self.nbytes += tensor.nbytes

    def add_matrix(self, name: str, entry: Matrix, matrix: Tensor) -> None:
        """Add a [rows, inputs] matrix that is 2:4 along its rows, as values and positions."""
        values, positions = masks.two_of_four(masks.in_groups(matrix))
        nibbles = (positions[..., 0] | positions[..., 1] << 2).flatten()
        low, high = F.pad(nibbles, (0, len(nibbles) % 2)).view(-1, 2).unbind(1)
        self.matrices[name], values = entry, values.flatten(1)
        if entry.fp8_of:
            values, scales = row_scaling.quantize(values)
            self.add(name + SCALES, scales)
        self.add(name + VALUES, values)
        self.add(name + POSITIONS, low | high << 4)

    def write(self, path: Path) -> int:
        """Write a new file, and return its index's checksum, which covers all of the file."""
        index = {
            "version": max((matrix.version for matrix in self.matrices.values()), default=1),
            "matrices": {name: matrix.as_entry() for name, matrix in self.matrices.items()},
            "aliases": self.aliases,
            "derived": self.derived,
            "crc32": {name: _checksum(tensor) for name, tensor in self.tensors.items()},
        }
        index["index_crc32"] = checksum = _index_checksum(index, self.tensors)
        path.touch()
        mode = path.stat().st_mode  # safetensors would let only its user read it
        try:
            save_file(self.tensors, path, {METADATA_KEY: json.dumps(index)})
        except SafetensorError as error:
            raise OSError(f"{path.name} could not be written: {error}") from error
        path.chmod(mode)
        return checksum


class Reader:
    """Maps a packed file or its shards and checks them, so that no read can fail halfway."""

    def __init__(self, path: Path) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.aliases: dict[str, str] = {}
        self.derived: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}  # of what `read` gives, as the model holds it
        self.dtypes: dict[str, torch.dtype] = {}
        self._tensors: dict[str, Tensor] = {}
        self.path = whole = path / FILE_NAME if path.is_dir() else path
        shards = whole.with_name(whole.name + LIST_SUFFIX)
        if not (whole.is_file() or shards.is_file()):
            raise FileNotFoundError(f"{whole} is not a file. Name what save_packed wrote.")
        try:
            listed = {whole.name: None}
            if not whole.is_file():
                listed = json.loads(shards.read_bytes())["metadata"]["index_crc32"]
            for name, checksum in listed.items():
                self.path = whole.with_name(name)
                self._open(checksum)
        except SafetensorError as error:
            raise self._damaged(f"it is cut short, or is not safetensors ({error})") from error
        except (json.JSONDecodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"its index cannot be read ({error!r})") from error
        self.path = path

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A copy of a tensor, with the zeros in place if it is a 2:4 weight."""
        if (matrix := self.matrices.get(name)) is None:
            return self._tensors[name].to(device, copy=True)
        values, pairs = self._tensors[name + VALUES].to(device), self._pairs(name, device)
        if matrix.fp8_of:
            scales = self._tensors[name + SCALES].to(device)
            values = row_scaling.dequantize(values, scales, self.dtypes[name])
        groups = values.new_zeros(matrix.rows, matrix.groups, 4)
        dense = groups.scatter_(2, pairs.long(), values.view(pairs.shape)).flatten(1)
        dense = dense[:, : matrix.inputs].unflatten(0, matrix.shape[:-1])
        return dense.mT if matrix.transposed else dense

    def stored_bytes(self, name: str) -> int:
        """The size of a 2:4 weight in the file, which is about its size once it is packed."""
        return self._tensors[name + VALUES].nbytes + self._tensors[name + POSITIONS].nbytes

    def _pairs(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """The two positions in each group of a 2:4 weight, as [rows, groups, 2]."""
        matrix, positions = self.matrices[name], self._tensors[name + POSITIONS].to(device)
        pairs = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], 1).view(-1, 2)
        return pairs[: matrix.rows * matrix.groups].view(matrix.rows, matrix.groups, 2)

    def _open(self, listed_checksum: int | None) -> None:
        file = safe_open(self.path, "pt")
        if (text := (file.metadata() or {}).get(METADATA_KEY)) is None:
            raise ValueError(
                f"{self.path} was not written by save_packed. Load it as you would any checkpoint, "
                "then call pack_for_inference(model)."
            )
        if (index := json.loads(text))["version"] not in VERSIONS:
            raise ValueError(
                f"{self.path} has version {index['version']!r} of the packed format, and this "
                f"release reads up to version {VERSIONS[-1]}. Upgrade lightning_sp24."
            )
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if tensors.keys() != index["crc32"].keys():
            raise self._damaged("its tensors are not those that its index lists")
        for name, tensor in tensors.items():
            if _checksum(tensor) != index["crc32"][name]:
                raise self._damaged(f"{name} fails its checksum")
            self._tensors[name] = tensor
            self.shapes[name], self.dtypes[name] = tuple(tensor.shape), tensor.dtype
        for name, entry in index["matrices"].items():
            self._add_matrix(name, Matrix(**entry))
        self.aliases |= index["aliases"]
        self.derived.update(index["derived"])
        if not set(self.aliases.values()) <= self.shapes.keys():
            raise self._damaged("it lacks a tensor that others are tied to")
        checksum = index.pop("index_crc32", None)  # the first releases wrote none
        if checksum not in (None, _index_checksum(index, tensors)):
            raise self._damaged("its index fails its checksum")
        if listed_checksum not in (None, checksum):
            raise self._damaged("it is from another save than the list of shards")

    def _add_matrix(self, name: str, matrix: Matrix) -> None:
        self.matrices[name] = matrix
        stored = self.shapes.pop(name + VALUES), self.shapes.pop(name + POSITIONS)
        expected = (matrix.rows, 2 * matrix.groups), (-(-matrix.rows * matrix.groups // 2),)
        if stored != expected or tuple(map(type, matrix)) != (int, int, bool, int, str):
            raise self._damaged(f"{name} does not have the shape that its index gives")
        self.shapes[name], self.dtypes[name] = matrix.model_shape, self.dtypes[name + VALUES]
        has_byte_positions = self.dtypes[name + POSITIONS] == torch.uint8
        if not (has_byte_positions and self.dtypes[name].is_floating_point):
            raise self._damaged(f"{name} has the wrong dtypes")
        if matrix.fp8_of:
            scaling = self.shapes.pop(name + SCALES), self.dtypes[name + SCALES], self.dtypes[name]
            if scaling != ((matrix.rows,), torch.float32, FP8_FORWARD):
                raise self._damaged(f"{name} is not e4m3 with an fp32 scale for each row")
            self.dtypes[name] = _FLOATS[matrix.fp8_of]
        if not torch.lt(*self._pairs(name).unbind(-1)).all():
            raise self._damaged(f"the positions of {name} do not ascend")

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}. Copy it or save it again.")


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _index_checksum(index: Mapping[str, object], tensors: Mapping[str, Tensor]) -> int:
    """The checksum of what gives the bytes their meaning: the index, the dtypes and the shapes."""
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    return zlib.crc32(json.dumps([index, layout], sort_keys=True).encode())
