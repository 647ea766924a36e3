"""Loading a transformers model by its name, and turning text into its batches."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from lightning_sp24.errors import listing, warn

FEWEST_TOKENS = 64
_CHARACTERS_PER_TOKEN = 16  # generous, so that a piece of text fills several sequences
_PIECES_AT_ONCE = 64  # which a tokenizer spreads over the cores


def load(name: str, in_16_bits: bool) -> tuple[Any, Any]:
    """The model, in the class and dtype that it was saved with, and its tokenizer if it has one."""
    import transformers

    folder = Path(name)
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or folder.exists()):
        raise FileNotFoundError(f"{name} is not a folder. Give a model folder or a hub name.")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    kind: Any = saved_as or transformers.AutoModelForCausalLM
    if getattr(kind, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(
            f"{name} takes more than text alone. Call prune(model, batches) from Python, with "
            "batches of its arguments."
        )
    try:
        model, found = kind.from_pretrained(name, dtype="auto", output_loading_info=True)
        if in_16_bits and model.dtype.itemsize > 2:
            del model  # a cast would round the buffers too, such as rotary frequencies
            model = kind.from_pretrained(name, dtype=torch.bfloat16)
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"The weights of {name} cannot be loaded: {error}") from error
    if missing := sorted(found["missing_keys"]):
        raise ValueError(
            f"{name} lacks weights that a {type(model).__name__} needs: {listing(missing, 3)}. "
            "Load it with the right class in Python, and call prune(model, batches)."
        )
    patterns = "tokenizer*", "vocab*", "*.model"
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in patterns):
        return model, None
    return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def encode(texts: Sequence[str], tokenizer: Any, tokens: int, length: int, most: int = 0) -> Tensor:
    """Draws sequences from all over the joined texts: `tokens`, or up to `most` if there are."""
    most = max(tokens, most)
    text, step = "\n".join(texts), _CHARACTERS_PER_TOKEN * length
    starts = list(range(0, len(text), step))
    random.Random(0).shuffle(starts)
    ids: list[int] = []
    while starts and len(ids) < most:
        pieces = [text[start : start + step] for start in starts[:_PIECES_AT_ONCE]]
        del starts[:_PIECES_AT_ONCE]
        for piece in tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]:
            ids += piece
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(
            f"--data has only {len(ids)} tokens, and calibration needs thousands. Give more text."
        )
    if len(ids) < tokens:
        warn(f"--data has {len(ids):,} tokens, not {tokens:,}. Less text loses more accuracy.")

    # Each sequence gets the special tokens that the tokenizer puts around a text.
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    split = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
    prefix, suffix = framed[:split], framed[split + len(bare) :]
    size = min(length - len(prefix) - len(suffix), len(ids) // 2)
    starts = list(range(0, min(len(ids), max(most, 2 * size)) - size + 1, size))
    return torch.tensor([prefix + ids[start : start + size] + suffix for start in starts])
