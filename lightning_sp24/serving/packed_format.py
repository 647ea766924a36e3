"""The packed file's layout, as docs/packed-format.md gives it. It is promised for good.

Nothing here knows of a model or of the kernels.
"""

import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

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
        """In each row."""
        return -(-self.inputs // 4)

    def as_entry(self) -> dict[str, Any]:
        return {key: it for key, it in self._asdict().items() if key != "experts" or it}


def compress(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and positions of an [outputs, inputs] matrix that is 2:4 along its rows."""
    groups = F.pad(matrix, (0, -matrix.shape[1] % 4)).unflatten(1, (-1, 4))
    in_0, in_1, in_2, in_3 = (groups != 0).unbind(-1)
    # Two ascending positions that cover the non-zeros.
    first, second = (~in_0).byte() + (in_2 & in_3), 1 + (~(in_0 & in_1)).byte() + in_3
    values = groups.gather(-1, torch.stack((first, second), -1).long()).flatten(1)
    nibbles = (first | second << 2).flatten()
    low, high = F.pad(nibbles, (0, len(nibbles) % 2)).view(-1, 2).unbind(1)
    return values, low | high << 4


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, Matrix],
    aliases: Mapping[str, str],
    derived: list[str],
) -> None:
    """`tensors` are contiguous and on the CPU. The file appears whole, or not at all."""
    index = {
        "version": 2 if any(it.experts for it in matrices.values()) else 1,
        "matrices": {name: it.as_entry() for name, it in matrices.items()},
        "aliases": aliases,
        "derived": derived,
        "crc32": {name: _checksum(it) for name, it in tensors.items()},
    }
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        (partial := Path(folder, path.name)).touch()
        mode = partial.stat().st_mode  # safetensors would let only the owner read it
        try:
            save_file(dict(tensors), partial, {METADATA_KEY: json.dumps(index)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
        partial.chmod(mode)
        os.replace(partial, path)


class Reader:
    """Checks the index as it opens the file, and each tensor as it reads it."""

    matrices: dict[str, Matrix]
    aliases: dict[str, str]
    """Further names of a tied tensor, each with the name that it is stored under."""
    derived: set[str]
    """Buffers that a state dict leaves out, and that a model on the meta device lacks."""
    shapes: dict[str, tuple[int, ...]]
    """Of everything that `read` gives, as the model holds it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file. Name one that save_packed wrote.")
        try:
            self._file: Any = safe_open(path, "pt")
        except SafetensorError as error:
            raise self._damaged(f"it is cut short, or is not safetensors ({error})") from error
        if (index := (self._file.metadata() or {}).get(METADATA_KEY)) is None:
            raise ValueError(
                f"{path} was not written by save_packed. Load it as you would any checkpoint, "
                "then call pack_for_inference(model)."
            )
        try:
            self._read_index(json.loads(index))
        except (json.JSONDecodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"its index cannot be read ({error!r})") from error

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A copy, with the zeros in place if it is a 2:4 weight."""
        if (matrix := self.matrices.get(name)) is None:
            return self._checked(name).to(device, copy=True)
        values, positions = (self._checked(name + it).to(device) for it in (VALUES, POSITIONS))
        if positions.dtype != torch.uint8 or not values.is_floating_point():
            raise self._damaged(f"{name} has the wrong dtypes")
        pairs = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], 1)
        pairs = pairs.flatten()[: values.numel()].view(matrix.rows, matrix.groups, 2)
        if not (pairs[..., 0] < pairs[..., 1]).all():
            raise self._damaged(f"the positions of {name} do not ascend")
        groups = values.new_zeros(matrix.rows, matrix.groups, 4)
        dense = groups.scatter_(2, pairs.long(), values.view(pairs.shape)).flatten(1)
        dense = dense[:, : matrix.inputs].unflatten(0, matrix.shape[:-1])
        return dense.mT if matrix.transposed else dense

    def stored_dtype(self, name: str) -> str:
        """Of a 2:4 weight, as safetensors names it."""
        return self._file.get_slice(name + VALUES).get_dtype()

    def _read_index(self, index: Any) -> None:
        if index["version"] not in VERSIONS:
            raise ValueError(
                f"{self._path} has version {index['version']!r} of the packed format, and this "
                f"release reads up to version {VERSIONS[-1]}. Upgrade lightning_sp24."
            )
        self.matrices = {name: Matrix(**it) for name, it in index["matrices"].items()}
        self.aliases, self.derived = index["aliases"], set(index["derived"])
        self._checksums = index["crc32"]
        names = self._file.offset_keys()
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}
        if self.shapes.keys() != self._checksums.keys():
            raise self._damaged("its tensors are not those that its index lists")
        for name, it in self.matrices.items():
            stored = self.shapes.pop(name + VALUES), self.shapes.pop(name + POSITIONS)
            expected = (it.rows, 2 * it.groups), (-(-it.rows * it.groups // 2),)
            if stored != expected or tuple(map(type, it)) != (int, int, bool, int):
                raise self._damaged(f"{name} does not have the shape that its index gives")
            self.shapes[name] = it.model_shape
        if not set(self.aliases.values()) <= self.shapes.keys():
            raise self._damaged("it lacks a tensor that others are tied to")

    def _checked(self, name: str) -> Tensor:
        tensor = self._file.get_tensor(name)
        if _checksum(tensor) != self._checksums[name]:
            raise self._damaged(f"{name} fails its checksum")
        return tensor

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {cause}. Copy it or save it again.")


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0
