"""Recording the launches of a function once, and replaying them in one C call.

The function is run on a `Buffer` for each tensor, which has a layout but no data. So its checks,
choices and argument building happen once for each layout, and a torch operation that the replay
would miss raises instead.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch

from lightning_sp24.backends import kernels
from lightning_sp24.internals import pytorch

_MOST_PROGRAMS = 8192  # each new token count adds a few
_ALIGNMENT = 256
_SLOT_SHIFT = 48

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Program(NamedTuple):
    code: bytes
    allocations: tuple[_Layout, ...]
    """One for each new result, and one that all temporaries share."""
    pick_results: Callable[[Sequence[Any]], Any]
    """Takes the results from a list of the arguments, the allocations and a last None."""


_PROGRAMS: dict[Hashable, Program] = {}


def replay(function: Callable[..., Any], static: Hashable, *tensors: Any) -> Any:
    """`function(static, *tensors)`, which gives two or more tensors or Nones.

    It may depend on nothing but `static` and the tensors' layouts. All but the first can be None.
    """
    signature: list[Any] = [function, static]
    buffers = []
    for tensor in tensors:
        if tensor is None:
            signature.append(None)
        else:
            buffers.append(address := tensor.data_ptr())
            device = tensor.get_device()
            signature += tensor.shape, tensor.stride(), tensor.dtype, device, address % 16
    key = tuple(signature)
    if (program := _PROGRAMS.get(key)) is None:
        if len(_PROGRAMS) >= _MOST_PROGRAMS:
            _PROGRAMS.clear()
        program = _PROGRAMS[key] = _record(function, static, tensors)

    device, results = key[5], list(tensors)
    is_current = device >= 0 and device == pytorch.current_device()
    for shape, strides, dtype in program.allocations:
        if is_current:  # this skips the dispatcher, but knows only the current GPU
            results.append(allocated := pytorch.empty_strided(shape, strides, dtype))
        else:
            results.append(allocated := tensors[0].new_empty_strided(shape, strides, dtype=dtype))
        buffers.append(allocated.data_ptr())
    kernels.run(program.code, device, buffers)
    results.append(None)
    return program.pick_results(results)


@dataclass(eq=False)
class _Memory:
    nbytes: int
    misalignment: int = 0
    slot: int | None = None
    """Its place among a call's buffers."""
    start: int = 0


class _Address(int):
    """An address in a recording. As a number, it is only as well aligned as the real one."""

    memory: _Memory


@dataclass
class _Recording:
    device: torch.device
    launches: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    reused: dict[str, "Buffer"] = field(default_factory=dict)


class Buffer:
    """A tensor's layout, with those of its methods that the launching code uses."""

    def __init__(
        self,
        recording: _Recording,
        memory: _Memory,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        self.recording, self.memory, self.device = recording, memory, recording.device
        self.dtype, self.itemsize, self.shape = dtype, dtype.itemsize, tuple(shape)
        self._strides = _contiguous_strides(shape) if strides is None else tuple(strides)

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self._strides, _contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    def data_ptr(self) -> int:
        address = _Address(self.memory.misalignment)
        address.memory = self.memory
        return address

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        dtype = dtype or self.dtype
        return Buffer(self.recording, _Memory(math.prod(shape) * dtype.itemsize), dtype, shape)

    def t(self) -> "Buffer":
        return self._as_strided(self.shape[::-1], self._strides[::-1])

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        assert (dim, start) == (1, 0)
        return self._as_strided((self.shape[0], length), self._strides)

    def view(self, *shape: int) -> "Buffer":
        if shape == self.shape:
            return self
        assert self.is_contiguous()
        assert math.prod(shape) == self.numel()
        return self._as_strided(shape, None)

    def copy_(self, source: "Buffer") -> Self:
        matrix_shape = math.prod(self.shape[:-1]), self.shape[-1]
        matrices: list[Any] = [
            buffer._as_strided(matrix_shape, (0, *buffer._strides))
            if len(buffer.shape) == 1
            else buffer.view(*matrix_shape)
            for buffer in (source, self)
        ]
        kernels.copy(*matrices)
        return self

    def to(self, dtype: torch.dtype) -> "Buffer":
        return self if dtype == self.dtype else self.new_empty(self.shape, dtype).copy_(self)

    def contiguous(self) -> "Buffer":
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def _as_strided(self, shape: Sequence[int], strides: Sequence[int] | None) -> "Buffer":
        return Buffer(self.recording, self.memory, self.dtype, shape, strides)


def _record(function: Callable[..., Any], static: Hashable, tensors: Sequence[Any]) -> Program:
    given = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
    if len(devices := {tensor.device for tensor in given.values()}) > 1:
        raise RuntimeError(f"A 2:4 layer got tensors on {' and '.join(map(str, devices))}.")
    recording = _Recording(tensors[0].device)
    arguments: list[Buffer | None] = [None] * len(tensors)
    for slot, (place, tensor) in enumerate(given.items()):
        memory = _Memory(0, tensor.data_ptr() % 16, slot)
        arguments[place] = Buffer(recording, memory, tensor.dtype, tensor.shape, tensor.stride())

    places = {id(buffer): place for place, buffer in enumerate(arguments)} | {id(None): -1}
    allocations: list[_Layout] = []
    results = function(static, *arguments)
    for result in results:
        if id(result) not in places:
            nbytes = result.numel() * result.itemsize
            is_whole = result.is_contiguous() and nbytes == result.memory.nbytes
            assert is_whole, "a result must be an argument, or all of a new buffer"
            assert result.memory.slot is None
            result.memory.slot = len(given) + len(allocations)
            places[id(result)] = len(tensors) + len(allocations)
            allocations.append((result.shape, _contiguous_strides(result.shape), result.dtype))

    code, scratch_bytes = array("q"), 0
    for operation, words in recording.launches:
        relative, encoded = 0, list(words)
        for index, word in enumerate(words):
            if isinstance(word, _Address):
                if (memory := word.memory).slot is None:
                    memory.slot, memory.start = len(given) + len(allocations), scratch_bytes
                    scratch_bytes += memory.nbytes + -memory.nbytes % _ALIGNMENT
                relative |= 1 << index
                encoded[index] = memory.slot << _SLOT_SHIFT | memory.start
        code.extend((operation, len(words), relative, *encoded))
    code.append(kernels.Operation.END)
    if scratch_bytes:
        allocations.append(((scratch_bytes,), (1,), torch.uint8))
    pick_results = itemgetter(*[places[id(result)] for result in results])
    return Program(code.tobytes(), tuple(allocations), pick_results)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
