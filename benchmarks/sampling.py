"""Millions of tokens of a language model's own text, several times faster than `generate` gives."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_CACHE_SHARE = 0.6  # of the GPU's free memory
_MOST_AT_ONCE = 2048


class _GrowingLayer(transformers.DynamicLayer):
    """A dynamic cache copies itself for each token, and a static one is attended to whole."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        start, new = self.get_seq_length(), (keys, values)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._room = [
                states.new_empty(*states.shape[:2], self._length, states.shape[3]) for states in new
            ]
        for room, states in zip(self._room, new, strict=True):
            room[:, :, start : start + states.shape[2]] = states
        self.keys, self.values = (room[:, :, : start + keys.shape[2]] for room in self._room)
        return self.keys, self.values


@torch.no_grad()
def sample(model: Any, sequences: int, length: int, seed: int = 0) -> Tensor:
    """From the whole distribution, starting at the model's end-of-text token. 16-bit on a GPU."""
    device, config, at_once = model.device, model.config, _MOST_AT_ONCE
    if device.type == "cuda":
        model = copy.deepcopy(model).half()
        torch.cuda.empty_cache()
        bytes_each = 4 * config.num_hidden_layers * config.hidden_size * length
        at_once = min(int(_CACHE_SHARE * torch.cuda.mem_get_info(device)[0] / bytes_each), at_once)
    generator = torch.Generator(device).manual_seed(seed)
    ids = torch.full((sequences, length), config.eos_token_id, device=device)
    for rows in ids.tensor_split(-(-sequences // at_once)):
        layers: Any = [_GrowingLayer(length) for _ in range(config.num_hidden_layers)]
        cache = transformers.Cache(layers=layers)
        # cuDNN's attention would make a plan for each length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            for place in range(1, length):
                logits = model(rows[:, place - 1 : place], past_key_values=cache).logits[:, 0]
                chances = logits.softmax(1, dtype=torch.float32)
                rows[:, place : place + 1] = chances.multinomial(1, generator=generator)
    return ids
