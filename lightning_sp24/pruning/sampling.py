"""Text that a language model writes itself, which is close to what it was trained on."""

from typing import Any

import torch
from torch import Tensor

from lightning_sp24.pruning import blocks, budget
from lightning_sp24.pruning.batches import is_causal_lm, seeded
from lightning_sp24.pruning.progress import Progress
from lightning_sp24.pruning.runner import evaluating

_FEWEST_SEQUENCES = 16
_TOKENS_PER_BATCH = 2048
_CACHE_BYTES = 6 << 30
_MOST_AT_ONCE = 256
# Whatever the model's own settings say, sample from its whole distribution and past a text's end.
_PLAIN_SAMPLING = {
    "do_sample": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "eos_token_id": None,
    "max_length": None,
    "cache_implementation": None,
    "use_cache": True,
    "return_dict_in_generate": False,
}


def sequence_length(model: Any, tokens: int, wanted: int | None) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or tokens
    # RoBERTa and its like start their positions after the padding token's.
    if any(getattr(it, "padding_idx", None) and "position" in n for n, it in model.named_modules()):
        limit -= 2
    if wanted is None:
        return min(budget.SAMPLE_LENGTH, limit, tokens // _FEWEST_SEQUENCES)
    if wanted > limit:
        raise ValueError(f"The model takes sequences of {limit} tokens at most, not {wanted}.")
    return wanted


def as_batches(sequences: Tensor) -> tuple[Tensor, ...]:
    """Enough of them to hold a few out."""
    count, length = sequences.shape
    return sequences.split(max(min(_TOKENS_PER_BATCH // length, count // _FEWEST_SEQUENCES), 1))


def sample_text(model: Any, tokens: int, length: int | None, device: torch.device) -> Tensor:
    """Token ids, [sequences, length]. Each token takes every weight, so all go to `device`."""
    if not is_causal_lm(model):
        raise ValueError(
            f"{type(model).__name__} cannot sample its own text, as only a causal language model "
            "of transformers can. Give it data to calibrate on."
        )
    length = sequence_length(model, tokens, length)
    sequences, start = -(-tokens // length), _start_token(model)
    at_once = min(_sequences_at_once(model, length, device), sequences)
    counts = [len(it) for it in torch.empty(sequences).split(at_once)]
    progress = Progress(f"sampling {sequences} x {length} tokens", len(counts) * length)
    rounds = []
    with evaluating(model, device), blocks.placed(model, device, {}), seeded(0, device):
        for count in counts:
            prompts = torch.full((count, 1), start, device=device)
            ids = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=length - 1,
                streamer=_Ticker(progress, device),
                **_PLAIN_SAMPLING,
            )
            rounds.append(ids.cpu())
    return vary_starts(torch.cat(rounds))


def vary_starts(sequences: Tensor) -> Tensor:
    """Rotates every other one. A model treats its first token apart, and real ones can be any."""
    count, length = sequences.shape
    seed = torch.Generator().manual_seed(0)
    shifts = torch.randint(length, (count, 1), generator=seed, device="cpu").to(sequences.device)
    shifts[1::2] = 0
    return sequences.gather(1, (torch.arange(length, device=shifts.device) + shifts) % length)


class _Ticker:
    """A streamer of `generate`."""

    def __init__(self, progress: Progress, device: torch.device) -> None:
        self._progress, self._device = progress, device

    def put(self, tokens: Tensor) -> None:
        self._progress.advance()
        # The cache outgrows its blocks at every token, and torch would hoard them all.
        if self._device.type == "cuda" and _idle_bytes(self._device) > _CACHE_BYTES:
            torch.cuda.empty_cache()

    def end(self) -> None:
        """There is nothing to flush."""


def _idle_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _start_token(model: Any) -> int:
    """With no token for a text's beginning, the end of the one before it serves."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    for name in ("bos_token_id", "eos_token_id"):
        for config in (model.generation_config, model.config.get_text_config()):
            token = getattr(config, name, None)
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < vocabulary:
                return token
    return 0


def _sequences_at_once(model: Any, length: int, device: torch.device) -> int:
    room = _CACHE_BYTES
    if device.type == "cuda":
        weights = sum(it.nbytes for it in model.parameters() if it.device != device)
        free = torch.cuda.mem_get_info(device)[0] + _idle_bytes(device)
        if weights > 0.9 * free:
            raise ValueError(
                f"Sampling text needs the whole model on {device}: {weights / 2**30:.1f} GiB, of "
                f"which {free / 2**30:.1f} are free. Give it data to calibrate on, and only one "
                "block has to fit."
            )
        room = min(room, (free - weights) // 2)
    # Keys and values for each layer, which is an upper bound where heads share them.
    embedding = model.get_input_embeddings().weight
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    return min(max(room // (2 * layers * length * embedding[0].nbytes), 1), _MOST_AT_ONCE)
