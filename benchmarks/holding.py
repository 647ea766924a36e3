"""Keeping some SMs busy from another stream, as NCCL does during a backward pass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.cuda._utils import _cuda_load_module

_SHARED_BYTES = 200 << 10  # so that no GEMM fits beside it

# words[0] counts the CTAs that have started. They wait for words[1], for 30 seconds at most.
_PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 words) {
  .reg .u64 address, now, end;
  .reg .u32 released;
  .reg .pred waits;
  ld.param.u64 address, [words];
  red.add.u32 [address], 1;
  mov.u64 end, %globaltimer;
  add.u64 end, end, 30000000000;
again:
  nanosleep.u32 20000;
  ld.volatile.u32 released, [address + 4];
  mov.u64 now, %globaltimer;
  setp.eq.u32 waits, released, 0;
  setp.lt.and.u64 waits, now, end, waits;
  @waits bra again;
  ret;
}
"""


@functools.cache
def _kernel() -> Any:
    kernel = _cuda_load_module(_PTX, ["hold"])["hold"]  # type: ignore[index]
    kernel.set_shared_memory_config(_SHARED_BYTES)
    return kernel


@contextlib.contextmanager
def holding(count: int) -> Iterator[None]:
    """Whatever runs inside has to have run before, as loading a kernel waits for the whole GPU."""
    words, stream = torch.zeros(2, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    release = torch.tensor([0, 1], dtype=torch.int32)
    torch.cuda.synchronize()
    _kernel()((count, 1, 1), (1, 1, 1), [words], _SHARED_BYTES, stream)
    while words.tolist()[0] < count:
        pass
    try:
        yield
        if stream.query():
            raise RuntimeError("The SMs were let go before the work was done.")
    finally:
        words.copy_(release)
        stream.synchronize()
