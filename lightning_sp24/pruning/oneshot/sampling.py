"""Text that a language model writes itself, which is close to what it was trained on."""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import Scratch, plain_torch, seeded
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import Batch, writes_text

_FEWEST_SEQUENCES = 16
_TOKENS_PER_BATCH = 2048
_CACHE_BYTES = 6 << 30
_MOST_AT_ONCE, _MOST_IN_BULK = 256, 4096
_SPAN, _CONTEXT = 256, 63
_REPLACED_SHARE = 0.08
# cuDNN's would make a plan for each length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def as_batches(sequences: Tensor) -> list[Batch]:
    """Splits the sequences into enough batches to hold a few out."""
    count, length = sequences.shape
    size = max(min(_TOKENS_PER_BATCH // length, count // _FEWEST_SEQUENCES), 1)
    return [Batch((ids,), {}) for ids in sequences.split(size) if len(ids)]


def check_can_sample(model: Any) -> None:
    if not writes_text(model, has_encoder=False):
        raise ValueError(
            f"{type(model).__name__} cannot sample its own text, as only a causal language model "
            "of transformers can. Give it data to calibrate on."
        )


def sample_text(
    model: Any, tokens: int, length: int | None, device: torch.device, bulk_seed: int | None = None
) -> Tensor:
    """Samples token ids, [sequences, length], with the whole model on `device`.

    A token costs a read of its context's cache, and that cache limits how many run at once. So
    text in bulk, which is asked for by a seed, is written in spans that see little of the last.
    """
    length, is_bulk = sequence_length(model, tokens, length), bulk_seed is not None
    sequences, span = -(-tokens // length), min(_SPAN, length) if is_bulk else length
    at_once = _sequences_at_once(model, span, device, is_bulk)
    starts = torch.full((sequences, 1), _start_token(model), device=device)
    prompts, rounds = starts.split(at_once), []

    def before_token(_: object, __: object, kwargs: dict[str, Any]) -> None:
        bar.update()
        for cache in kwargs.values():
            _stop_copying(cache, new_tokens)
        # Other kinds of cache outgrow their blocks at every token, and torch would hoard them all.
        if device.type == "cuda" and not is_bulk and _idle_bytes(device) > _CACHE_BYTES:
            torch.cuda.empty_cache()

    bar = tqdm(desc=f"sampling {sequences} x {length} tokens", total=len(prompts) * (length - 1))
    placed, attention = blocks.placed(model, device, {}), sdpa_kernel(_ATTENTION)
    with (
        Scratch(model),
        plain_torch(device),
        placed,
        seeded(bulk_seed or 0, device),
        attention,
        bar,
    ):
        writer = model.get_base_model() if hasattr(model, "get_base_model") else model
        writer.register_forward_pre_hook(before_token, with_kwargs=True)
        # The model's own settings might cut its distribution short, or stop at a text's end.
        model.generation_config = type(model.generation_config)()
        for ids in prompts:
            while (missing := length - ids.shape[1]) > 0:
                context = torch.cat((ids[:, :1], ids[:, 1:][:, -_CONTEXT:]), 1)
                new_tokens = min(span - context.shape[1], missing)
                written = model.generate(
                    input_ids=context,
                    attention_mask=torch.ones_like(context),
                    max_new_tokens=new_tokens,
                    **{"do_sample": True, "top_k": 0, "use_cache": True},
                )
                ids = torch.cat((ids, written[:, context.shape[1] :]), 1)
            rounds.append(ids.cpu())
    return vary_starts(torch.cat(rounds))


def _stop_copying(cache: Any, new_tokens: int) -> None:
    """transformers' plain cache copies itself for each token. This gives it room to grow into."""
    for layer in getattr(cache, "layers", ()):
        if type(layer).__name__ == "DynamicLayer" and not layer.is_initialized:
            layer.update = functools.partial(_append, weakref.proxy(layer), new_tokens, [])


def _append(
    layer: Any, to_come: int, rooms: list[Tensor], keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    start, new = layer.get_seq_length(), (keys, values)
    if not rooms:
        layer.lazy_initialization(keys, values)
        rooms += (F.pad(part, (0, 0, 0, to_come)) for part in new)
    for room, part in zip(rooms, new, strict=True):
        room.narrow(-2, start, part.shape[-2]).copy_(part)
    layer.keys, layer.values = (room.narrow(-2, 0, start + keys.shape[-2]) for room in rooms)
    return layer.keys, layer.values


def vary_starts(sequences: Tensor, seed: int = 0) -> Tensor:
    """Rotates every other sequence, since a model treats its first token apart."""
    count, length = sequences.shape
    draws = torch.Generator().manual_seed(seed)
    shifts = torch.randint(length, (count, 1), generator=draws, device="cpu").to(sequences.device)
    shifts[(seed + 1) % 2 :: 2] = 0
    return sequences.gather(1, (torch.arange(length, device=shifts.device) + shifts) % length)


def with_rare_tokens(sequences: Tensor) -> Tensor:
    """Draws a few places evenly from all the text's tokens, as it says little about the rare ones.

    The dense model supplies the targets, so the result need not make sense. The rows that will be
    held out stay as they are.
    """
    rows = sum(len(batch.input) for batch in budget.split_held_out(as_batches(sequences))[0])
    fitted, held_out = sequences.tensor_split([rows])
    draws, seen = torch.Generator().manual_seed(0), fitted.unique()
    is_kept = torch.rand(fitted.shape, generator=draws, device="cpu") >= _REPLACED_SHARE
    others = seen[torch.randint(len(seen), fitted.shape, generator=draws, device="cpu")]
    return torch.cat((fitted.where(is_kept, others), held_out))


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


def _sequences_at_once(model: Any, length: int, device: torch.device, is_bulk: bool) -> int:
    room, most = _CACHE_BYTES, _MOST_AT_ONCE
    if device.type == "cuda":
        weights = sum(weight.nbytes for weight in model.parameters() if weight.device != device)
        free = torch.cuda.mem_get_info(device)[0] + _idle_bytes(device)
        if weights > 0.9 * free:
            raise ValueError(
                f"Sampling text needs the whole model on {device}: {weights / 2**30:.1f} GiB, of "
                f"which {free / 2**30:.1f} are free. Give it data to calibrate on, and only one "
                "block has to fit."
            )
        half = (free - weights) // 2
        room, most = (half, _MOST_IN_BULK) if is_bulk else (min(room, half), most)
    # Keys and values for each layer, which is an upper bound where heads share them.
    embedding = model.get_input_embeddings().weight
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    return min(max(room // (2 * layers * length * embedding[0].nbytes), 1), most)
