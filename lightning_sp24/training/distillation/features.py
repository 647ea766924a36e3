"""The teacher's term for a model without logits: the squared error of its output."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_sp24.pruning.oneshot.batches import deep_tensors
from lightning_sp24.pruning.padding import member
from lightning_sp24.training.distillation import calls, weighting


def of(output: object) -> list[Tensor]:
    """The tensors in an output that a student could imitate, the likeliest first."""
    tensors = deep_tensors((member(output, "sentence_embedding"), output))
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.dim()]


def names_logits(output: object) -> bool:
    """Whether the output has a place for logits, even an empty one."""
    return hasattr(output, "logits") or (isinstance(output, Mapping) and "logits" in output)


def is_used(loss: Tensor | None, output: object) -> bool:
    """Whether the loss, or without one any loss at all, can come from a tensor in the output."""
    trained = (tensor for tensor in deep_tensors(output) if tensor.requires_grad)
    return any(loss is None or weighting.depends(loss, tensor) for tensor in trained)


def used_places(loss: Tensor | None, call: calls.Call) -> list[int]:
    return [place for place, tensor in enumerate(of(call.output)) if is_used(loss, tensor)]


def pair(call: calls.Call, place: int, taught: object) -> tuple[Tensor, Tensor]:
    """The student's output in that place and the teacher's, in fp32 and without padding."""
    own, theirs = of(call.output)[place], of(taught)[place : place + 1]
    if not theirs or theirs[0].shape != own.shape:
        raise ValueError(
            f"The student's output has the shape {tuple(own.shape)}, and the teacher's has "
            f"{tuple(theirs[0].shape) if theirs else 'none'}. Use a teacher with the same outputs."
        )
    rows = calls.counted_tokens(call, own)
    return own[rows].float(), theirs[0].to(own.device)[rows].float()


def squared_error(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The sum of the squared errors and what to divide it by: the sum of the teacher's squares.

    So the term weighs the same for unit vectors as for noise, at any width.
    """
    error = torch.stack([(own - theirs).square().sum() for own, theirs in pairs]).sum()
    energy = torch.stack([theirs.square().sum() for _, theirs in pairs]).sum()
    return error, energy.where(energy > 0, sum(own.numel() for own, _ in pairs) or 1)
