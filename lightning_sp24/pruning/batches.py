"""A user's batches as calls of the model, and what its outputs say of its quality."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_sp24.pruning import budget


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        """The token ids, or else the first tensor."""
        return tensors_in((self.kwargs.get("input_ids"), self.args, self.kwargs))[0]

    @property
    def tokens(self) -> int:
        """A guess, for anything but token ids."""
        return (
            self.input.shape[:-1].numel() if self.input.is_floating_point() else self.input.numel()
        )


def read_batches(batches: Iterable[Any]) -> list[Batch]:
    if isinstance(batches, Tensor | Mapping | str) or not _is_iterable(batches):
        raise TypeError(
            f"`batches` must be an iterable of batches, such as a list or a DataLoader, not a "
            f"{type(batches).__name__}. Put one batch in a list, or split it: `ids.split(8)`."
        )
    read, tokens = [], 0
    for index, given in enumerate(itertools.islice(batches, budget.MOST_BATCHES)):
        if isinstance(given, Mapping):
            batch = Batch((), {key: it for key, it in given.items() if key != "use_cache"})
        else:
            batch = Batch(tuple(given) if isinstance(given, tuple | list) else (given,), {})
        if not tensors_in(batch) or not batch.input.numel():
            raise ValueError(
                f"Batch {index}, a {type(given).__name__}, holds no tensor, or an empty one. A "
                "batch is a tensor, or a tuple or mapping of the model's arguments. Tokenize text "
                "with return_tensors='pt'."
            )
        read.append(batch)
        if (tokens := tokens + batch.tokens) >= budget.MOST_TOKENS:
            break
    if not read:
        raise ValueError("`batches` is empty. If it is an iterator, has it been used up?")
    return read


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def tensors_in(nest: Any) -> list[Tensor]:
    return [it for it in tree_leaves(nest) if isinstance(it, Tensor)]


@contextlib.contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Leaves torch's generators as they were."""
    gpus = {it.index for it in devices if it.type == "cuda"}
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def is_causal_lm(model: Any) -> bool:
    can_generate = getattr(model, "can_generate", None)
    if not (can_generate and can_generate()) or model.config.is_encoder_decoder:
        return False
    return model.main_input_name == "input_ids"


def prediction(output: Any) -> Tensor:
    """The logits, or else the first floating-point tensor."""
    for tensor in tensors_in((_field(output, "logits"), output)):
        if tensor.is_floating_point():
            return tensor
    raise ValueError(
        f"The model returns a {type(output).__name__} with no floating-point tensor in it. Pass a "
        "module that returns a tensor, or a tuple or mapping with one."
    )


def loss(model: nn.Module, batch: Batch, output: Any, device: torch.device) -> Tensor | None:
    """The model's own, or a language model's for the next token. None if there is neither."""
    own = _own_loss(output)
    if own is not None or not is_causal_lm(model):
        return own
    logits, labels = prediction(output).to(device), batch.input.to(device)
    if logits.shape[:-1] != labels.shape or labels.shape[-1] < 2:
        return None
    labels = labels[:, 1:].long()
    if (mask := batch.kwargs.get("attention_mask")) is not None and mask.dim() == 2:
        real = mask.to(device) != 0
        labels = labels.where(real[:, 1:] & real[:, :-1], -100)
    # By sequence, as the logits of a whole batch can be too large for fp32.
    sums = (
        F.cross_entropy(x[:-1].float(), y, reduction="sum")
        for x, y in zip(logits, labels, strict=True)
    )
    return torch.stack(list(sums)).sum() / (labels != -100).sum()


def probing_gradient(output: Any, real_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
    """An output and a gradient for it, whose square says how much an error there costs.

    For logits, labels are drawn from the model's own prediction, so the batches need none.
    """
    own, predicted = _own_loss(output), prediction(output)
    is_logits = predicted is _field(output, "logits") and predicted.shape[-1] > 1
    if own is not None and not is_logits:
        return own, torch.ones_like(own)
    if is_logits:
        gradient = predicted.detach().softmax(-1)
        for rows in gradient.view(-1, gradient.shape[-1]).split(256):
            sums = rows.cumsum(1, dtype=torch.float32)
            drawn = torch.searchsorted(sums, sums[:, -1:] * torch.rand_like(sums[:, -1:]))
            drawn.clamp_(max=rows.shape[1] - 1)
            rows.scatter_(1, drawn, rows.gather(1, drawn) - 1)
    else:
        gradient = torch.randn_like(predicted)
    if real_tokens is not None and real_tokens.shape == predicted.shape[:-1]:
        gradient *= real_tokens.to(gradient.device).unsqueeze(-1)
    return predicted, gradient


def _own_loss(output: Any) -> Tensor | None:
    found = _field(output, "loss") if isinstance(output, Mapping) else output
    return next((it for it in tensors_in(found) if it.is_floating_point() and not it.dim()), None)


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
