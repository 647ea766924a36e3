"""The learning rate at which pruned weights recover."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sp24.errors import warn
from lightning_sp24.weights.state import WeightState

# Adam moves a weight by about its rate, so that is a fraction of the weights' size. The best rates
# of GPT-2 at 32,768 tokens a step, and of SmolLM2 at 4,096, both lie near this rule.
_FRACTION, FULL_STEP_TOKENS = 0.005, 32_768
_USUAL_TOKENS, _FAR_TOO_LOW = 4096, 0.1


def to_recover(weights: Iterable[Tensor], step_tokens: int) -> float:
    """Adam's peak rate for these dense weights, at that many tokens a step."""
    sizes = (weight.detach().float().square().mean().sqrt().cpu() for weight in weights)
    batch_factor = min(step_tokens / FULL_STEP_TOKENS, 1) ** 0.5
    return _FRACTION * float(torch.stack([*sizes]).median()) * batch_factor


def warn_if_too_low(weights: Iterable[WeightState], optimizers: Iterable[Optimizer]) -> None:
    """Warns if an optimizer like Adam will hardly move the `weights`, which are to be pruned."""
    parts = {id(weight.store.parameter): weight.store.local() for weight in weights}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    for group in filter(lambda group: "betas" in group, groups):
        trained = (id(weight) for weight in group["params"] if weight.requires_grad)
        own = [parts[key] for key in trained if key in parts and parts[key].numel()]
        if own and (peak := _peak(group)) < _FAR_TOO_LOW * (rate := to_recover(own, _USUAL_TOKENS)):
            warn(
                f"The learning rate, at most {peak:.2g}, is far too low to recover from pruning: "
                f"half of each weight goes, and the rest has to move. Try about {rate:.1g}."
            )
            return


def _peak(group: Mapping[str, float]) -> float:
    """A scheduler may be warming up, and notes where it is going."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
