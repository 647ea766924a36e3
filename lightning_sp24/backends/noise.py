"""The random stream of the unbiased weight-gradient estimate. It is separate from torch's own.

Each device has a 64-bit key, which every draw reads and then advances on the device itself. So a
replayed CUDA graph draws afresh, and nothing waits for the CPU.
"""

import hashlib

import torch
from torch import Tensor

_KEYS: dict[torch.device, Tensor] = {}
_WORD = 0xFFFFFFFF


def seek(device: torch.device, seed: int, step: int, rank: int = 0) -> None:
    """Start the stream of one optimizer step. Each `rank` has its own."""
    digest = hashlib.blake2b(f"{seed} {rank} {step}".encode(), digest_size=8).digest()
    if device not in _KEYS:
        with torch.inference_mode(False):
            _KEYS[device] = torch.empty((), dtype=torch.int64, device=device)
    _KEYS[device].fill_(int.from_bytes(digest) >> 2)


def restart(device: torch.device) -> None:
    """Start again from torch's seed, on this device and on every one used so far."""
    for known in {device, *_KEYS}:
        seek(known, torch.initial_seed(), 0)


def key(device: torch.device) -> Tensor:
    if device not in _KEYS:
        seek(device, torch.initial_seed(), 0)
    return _KEYS[device]


def uniform(like: Tensor) -> Tensor:
    """A matrix of numbers strictly between 0 and 1: the same that `csrc/pack/forms.cuh` gives."""
    (rows, cols), steps = like.shape, min(round(1 / torch.finfo(like.dtype).eps), 1 << 16)
    patches = (cols + 7) // 8
    words = [_draw(like.device, rows * patches).view(rows, patches)]
    for _ in range(3):  # a word's halves serve the same column of a patch's two tiles
        words.append((words[-1] ^ words[-1] >> 15) * 0x93D765DD & _WORD)
    dice = torch.stack([*words, *(word >> 16 for word in words)], 2).flatten(1)[:, :cols]
    return (((dice & steps - 1) + 0.5) / steps).to(like.dtype)


def _draw(device: torch.device, count: int) -> Tensor:
    low, high = key(device) & _WORD, key(device) >> 32
    key(device).add_(1)
    return _scramble(_scramble(torch.arange(count, device=device) ^ high) + low * 0x9E3779B9)


def _scramble(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16
