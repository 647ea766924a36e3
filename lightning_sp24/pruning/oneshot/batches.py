"""A user's batches as calls of the model, and its outputs as a prediction and a loss."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import deep_map
from lightning_sp24.pruning.padding import member


def deep_tensors(nest: object) -> list[Tensor]:
    found: list[Tensor] = []
    deep_map(lambda tensor: found.append(tensor) or tensor, nest)  # type: ignore[func-returns-value]
    return found


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        """The token ids, or else the first tensor."""
        named = [member(part, "input_ids") for part in (self.kwargs, *self.args)]
        return deep_tensors((named, self))[0]

    @property
    def tokens(self) -> int:
        """How many token ids the batch has, or else how many rows its input has."""
        input = self.input
        return input.shape[:-1].numel() if input.is_floating_point() else input.numel()


def each_batch(model: nn.Module, batches: Iterable[Any]) -> Iterator[Batch]:
    """Copies each batch as it arrives, since a loader may refill it to make the next."""
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, Tensor | Mapping | str) or not is_iterable:
        raise TypeError(
            f"`batches` must be an iterable of batches, such as a list or a DataLoader, not a "
            f"{type(batches).__name__}. Put one batch in a list, or split it: `ids.split(8)`."
        )
    index, signature = -1, inspect.signature(model.forward)
    is_seq2seq = writes_text(model, has_encoder=True)
    for index, given in enumerate(batches):
        try:
            batch = deep_map(lambda tensor: tensor.detach().clone(), _as_call(given, signature))
        except (TypeError, copy.Error) as error:
            raise TypeError(f"Batch {index} cannot be copied: {error}. Leave that out.") from error
        if not deep_tensors(batch) or not batch.input.numel():
            raise ValueError(
                f"Batch {index}, a {type(given).__name__}, holds no tensor, or an empty one. A "
                "batch is a tensor, or a tuple or mapping of the model's arguments. Tokenize text "
                "with return_tensors='pt'."
            )
        yield _with_labels(batch, signature) if is_seq2seq else batch
    if index < 0:
        raise ValueError("`batches` is empty. If it is an iterator, has it been used up?")


def take(batches: Iterator[Batch], tokens: int, count: int | None = None) -> list[Batch]:
    """The next batches, until there are that many tokens or that many of them."""
    taken, room = [], budget.MOST_BYTES
    for batch in itertools.islice(batches, count if tokens > 0 else 0):
        taken.append(batch)
        tokens -= batch.tokens
        room -= sum(part.nbytes for part in deep_tensors(batch))
        if tokens <= 0 or room <= 0:
            break
    return taken


def _as_call(given: Any, signature: inspect.Signature) -> Batch:
    """A batch's members are the model's arguments, unless only the whole batch fits as one."""
    if isinstance(given, Batch):
        return given
    whole = spread = Batch((given,), {})
    if isinstance(given, tuple | list):
        spread = Batch(tuple(given), {})
    elif isinstance(given, Mapping) or dataclasses.is_dataclass(given):
        keys = given if isinstance(given, Mapping) else given.__dataclass_fields__
        spread = Batch((), {key: member(given, key) for key in keys if key != "use_cache"})
    return whole if _fits(whole, signature) and not _fits(spread, signature) else spread


def _fits(batch: Batch, signature: inspect.Signature) -> bool:
    try:
        return bool(signature.bind(*batch.args, **batch.kwargs))
    except TypeError:
        return False


def _with_labels(batch: Batch, signature: inspect.Signature) -> Batch:
    """Lets a decoder that is given nothing to write repeat the encoder's text."""
    given = dict(zip(signature.parameters, batch.args, strict=False)) | batch.kwargs
    targets = map(given.get, ("labels", "decoder_input_ids", "decoder_inputs_embeds"))
    if (ids := given.get("input_ids")) is None or any(target is not None for target in targets):
        return batch
    labels = ids if (mask := given.get("attention_mask")) is None else ids.where(mask != 0, -100)
    return Batch(batch.args, batch.kwargs | {"labels": labels})


class Output(NamedTuple):
    prediction: Tensor
    """The logits or the sentence embeddings, or else the first floating-point tensor."""
    is_logits: bool
    loss: Tensor | None

    @classmethod
    def of(cls, output: object, batch: Batch) -> Self:
        logits, given = member(output, "logits"), {*map(id, deep_tensors(batch))}
        # Some models return their batch, with their results added.
        tensors = sorted(deep_tensors(output), key=lambda tensor: id(tensor) in given)
        candidates = *deep_tensors((logits, member(output, "sentence_embedding"))), *tensors
        if (prediction := next(filter(Tensor.is_floating_point, candidates), None)) is None:
            raise ValueError(
                f"The model returns a {type(output).__name__} with no floating-point tensor in it. "
                "Pass a module that returns a tensor, or a tuple or mapping with one."
            )
        losses = output if isinstance(output, Tensor | tuple | list) else member(output, "loss")
        scalars = (tensor for tensor in deep_tensors(losses) if not tensor.dim())
        loss = next(filter(Tensor.is_floating_point, scalars), None)
        return cls(prediction, prediction is logits and prediction.shape[-1] > 1, loss)


def writes_text(model: Any, *, has_encoder: bool) -> bool:
    """Whether this is a model of transformers that generates text, with or without an encoder."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    return model.main_input_name == "input_ids" and model.config.is_encoder_decoder == has_encoder
