"""Finding a model's MLPs, and a copy of each that a trial run has shown to compute the same."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.pruning.mlp_copy import Mlp, Projection, bare_copy, can_copy, has_hooks
from lightning_sp24.weights.store import features


class Group(NamedTuple):
    owner: nn.Module
    """The innermost module that holds all of the layers."""
    layers: list[nn.Module]


def find_groups(model: nn.Module) -> list[Group]:
    unclaimed, groups = structure.find_mlp_layers(model), []
    for owner in reversed(list(model.modules())):  # inner modules first
        near = (it for child in owner.children() for it in (child, *child.children()))
        if len(layers := [it for it in dict.fromkeys(near) if it in unclaimed]) > 1:
            unclaimed.difference_update(layers)
            groups.append(Group(owner, layers))
    return groups[::-1]


def copy_mlp(
    group: Group, names: Mapping[nn.Module, str], device: torch.device, dtype: torch.dtype
) -> Mlp | None:
    is_whole = can_copy(group.owner, group.layers)
    module = group.owner if is_whole else _rejoin(group, device, dtype)
    if module is None:
        return None
    mlp = Mlp(module, names)
    return mlp if mlp.probe(device, dtype) else None


class _Activation(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)


def _rejoin(group: Group, device: torch.device, dtype: torch.dtype) -> nn.Module | None:
    """The parts of an MLP that shares its owner with attention and norms, as one module.

    A guess counts only if it gives the last layer the very input that the owner gives it.
    """
    first, *_, last = group.layers
    outlets = [it for it in group.owner.children() if last in it.children()]
    guesses = [it for it in _guesses(group) if can_copy(nn.Sequential(it, last), group.layers)]
    if not guesses or any(map(has_hooks, outlets)):
        return None
    try:
        stand_ins = _run_owner(group, device, dtype)
        ((rows, _),), ((hidden, _),) = stand_ins[first].calls, stand_ins[last].calls
        for guess in guesses:
            if bare_copy(guess, stand_ins)(rows).equal(hidden):
                return nn.Sequential(guess, last)
    except Exception:  # the model's own code, which may want other arguments or shapes
        pass
    return None


def _guesses(group: Group) -> Iterator[nn.Module]:
    """What may lead from the MLP's input to its last layer."""
    owner, (first, *others) = group
    # BERT has a module for just that.
    yield from (child for child in owner.children() if first in child.children())
    if len(others) == 1:  # OPT, BART and torch's own layers hold the activation beside the layers
        for name, member in (vars(owner) | owner._modules).items():
            if name.startswith("act") and callable(member):
                yield nn.Sequential(first, _Activation(member))


def _run_owner(
    group: Group, device: torch.device, dtype: torch.dtype
) -> dict[nn.Module, Projection]:
    """Runs a copy on made-up weights, as the real ones may be sharded. Gives its linear layers."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    stand_ins = {it: Projection() for it in group.owner.modules() if structure.is_linear(it)}
    for layer, projection in stand_ins.items():
        inputs, outputs = features(layer)
        projection.lend(noise(outputs, inputs) / inputs**0.5, noise(outputs))
    trial = bare_copy(group.owner, stand_ins)
    for name, part in group.owner.named_modules():
        if part not in stand_ins:
            members = vars(trial.get_submodule(name))
            for key, it in part._parameters.items():
                shape = part.normalized_shape if isinstance(part, nn.LayerNorm) else None
                members[key] = None if it is None else noise(*(shape or it.shape))
            members |= {k: it if it is None else it.to(device) for k, it in part._buffers.items()}

    _, *others = inspect.signature(trial.forward).parameters.values()
    masks = [None for it in others if it.default is it.empty and it.kind < it.VAR_POSITIONAL]
    trial(noise(1, 8, features(group.layers[0])[0]).requires_grad_(), *masks)
    return stand_ins
