"""Text that a language model writes itself, which is close to what it was trained on."""

from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import Scratch, plain_torch, seeded
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import writes_text

_FEWEST_SEQUENCES = 16
_TOKENS_PER_BATCH = 2048
_CACHE_BYTES = 6 << 30
_MOST_AT_ONCE = 256


def sequence_length(model: Any, tokens: int, wanted: int | None) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or tokens
    # RoBERTa and its like start their positions after the padding token's.
    tables = (module for name, module in model.named_modules() if "position" in name)
    if any(getattr(table, "padding_idx", None) for table in tables):
        limit -= 2
    if wanted is None:
        return min(budget.SAMPLE_LENGTH, limit, tokens // _FEWEST_SEQUENCES)
    if wanted > limit:
        raise ValueError(f"The model takes sequences of {limit} tokens at most, not {wanted}.")
    return wanted


def as_batches(sequences: Tensor) -> tuple[Tensor, ...]:
    """Splits the sequences into enough batches to hold a few out."""
    count, length = sequences.shape
    return sequences.split(max(min(_TOKENS_PER_BATCH // length, count // _FEWEST_SEQUENCES), 1))


def sample_text(model: Any, tokens: int, length: int | None, device: torch.device) -> Tensor:
    """Samples token ids, [sequences, length], with the whole model on `device`."""
    if not writes_text(model, has_encoder=False):
        raise ValueError(
            f"{type(model).__name__} cannot sample its own text, as only a causal language model "
            "of transformers can. Give it data to calibrate on."
        )
    length = sequence_length(model, tokens, length)
    sequences, start = -(-tokens // length), _start_token(model)
    at_once = min(_sequences_at_once(model, length, device), sequences)
    prompts, rounds = torch.full((sequences, 1), start, device=device).split(at_once), []

    def after_token(*call: object) -> None:
        bar.update()
        # The cache outgrows its blocks at every token, and torch would hoard them all.
        if device.type == "cuda" and _idle_bytes(device) > _CACHE_BYTES:
            torch.cuda.empty_cache()

    bar = tqdm(desc=f"sampling {sequences} x {length} tokens", total=len(prompts) * (length - 1))
    placed = blocks.placed(model, device, {})
    with Scratch(model), plain_torch(device), placed, seeded(0, device), bar:
        model.get_input_embeddings().register_forward_hook(after_token)
        # The model's own settings might cut its distribution short, or stop at a text's end.
        model.generation_config = type(model.generation_config)()
        options = {"do_sample": True, "top_k": 0, "use_cache": True, "max_new_tokens": length - 1}
        for ids in prompts:
            mask = torch.ones_like(ids)
            rounds.append(model.generate(input_ids=ids, attention_mask=mask, **options).cpu())
    return vary_starts(torch.cat(rounds))


def vary_starts(sequences: Tensor) -> Tensor:
    """Rotates every other sequence, since a model treats its first token apart."""
    count, length = sequences.shape
    seed = torch.Generator().manual_seed(0)
    shifts = torch.randint(length, (count, 1), generator=seed, device="cpu").to(sequences.device)
    shifts[1::2] = 0
    return sequences.gather(1, (torch.arange(length, device=shifts.device) + shifts) % length)


def _idle_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _start_token(model: Any) -> int:
    """The token that begins a text or, if there is none, the one that ends the text before."""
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
        weights = sum(weight.nbytes for weight in model.parameters() if weight.device != device)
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
