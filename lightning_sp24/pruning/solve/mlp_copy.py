"""Running a model's MLP with other weights, apart from its hooks, compilation and sharding.

What lies between the MLP's layers is computed by the model's own code: a copy of their parent
module is called, in which the first layers give the outputs that we choose, and the last one's
input is read. The parent may hold attention and norms too, as BERT's and OPT's do. Those run on one
token, with a single number for all their weights.
"""

import contextlib
import inspect
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.conversion.structure import is_linear
from lightning_sp24.internals.pytorch import tree_leaves
from lightning_sp24.nn.linear import SparseLayer, is_users_subclass, keep_forward_called
from lightning_sp24.pruning.isolation import bare_copy, is_plain_method
from lightning_sp24.weights.store import features

Weights = Mapping[str, Tensor]
"""A tensor for each layer, by its name. Matrices are [out, in]."""


class _Reached(BaseException):
    """Ends a call of the parent at the MLP's last layer."""


class _Projection(nn.Module):
    """Replaces a linear layer. It notes its inputs, and returns `output` if one is set."""

    def __init__(self, layer: nn.Module, filler: Tensor) -> None:
        super().__init__()
        self.weight = filler.expand(features(layer)[::-1])
        self.bias = self.weight[:, 0]
        self.inputs: list[Tensor] = []
        self.output: Tensor | None = None
        self.ends_call = False
        self.register_forward_pre_hook(keep_forward_called)

    def forward(self, input: Tensor) -> Tensor:
        self.inputs.append(input)
        if self.ends_call:
            raise _Reached
        if self.output is None:
            return input.mean(-1, keepdim=True) + self.bias
        return self.output[(None,) * (input.dim() - 2)]


class Mlp:
    """Layers that read a token, a function without weights, and a last layer that writes it."""

    def __init__(self, parent: nn.Module, layers: Mapping[str, nn.Module], filler: Tensor) -> None:
        """`filler` is a scalar of the device and dtype to compute in. Raises if it is no MLP."""
        self.shapes = {name: features(layer)[::-1] for name, layer in layers.items()}
        (self.first, shape), *_, (final, _) = self.shapes.items()
        self.last = next((name for name in layers if self.shapes[name] != shape), final)
        self.width, self.filler = shape[1], filler

        replaced = {part: _Projection(part, filler) for part in filter(is_linear, parent.modules())}
        self._projections = list(replaced.values())
        self._openers = {name: replaced[layer] for name, layer in layers.items()}
        self._last = self._openers.pop(self.last)
        self._parent = bare_copy(parent, replaced)
        for name, part in parent.named_modules():
            if part not in replaced:
                vars(self._parent.get_submodule(name)).update(_filled_tensors(part, filler))

        _, *others = inspect.signature(self._parent.forward).parameters.values()
        self._is_alone = len(replaced) == len(layers)
        positional = (argument for argument in others if argument.kind < argument.VAR_POSITIONAL)
        self._masks = [None for argument in positional if argument.default is argument.empty]
        if (others and self._is_alone) or not self._is_separable():
            raise ValueError("The MLP reads more than its input, or writes more than its output.")
        self._last.ends_call = True

    def __call__(self, rows: Tensor, weights: Weights, biases: Weights) -> tuple[Tensor, Tensor]:
        """The last layer's input and output, for rows of [tokens, width], in the dtype of those."""

        def project(name: str, input: Tensor) -> Tensor:
            bias = biases[name].to(rows.dtype) if name in biases else None
            return F.linear(input, weights[name].to(rows.dtype), bias)

        with contextlib.suppress(_Reached):
            self._call_parent({name: project(name, rows) for name in self._openers})
        hidden = self._take_hidden().to(rows.dtype)
        return hidden, project(self.last, hidden)

    def _call_parent(self, outputs: Weights) -> object:
        """Calls the parent on made-up input, with these outputs of the first layers."""
        for name, output in outputs.items():
            self._openers[name].output = output
        tokens = len(outputs[self.first]) if self._is_alone else 1
        self._last.output = self._last.bias.repeat(tokens, 1)
        token = torch.linspace(1, 2, self.width, device=self.filler.device) * self.filler
        return self._parent(token.to(self.filler).repeat(1, tokens, 1), *self._masks)

    def _take_hidden(self) -> Tensor:
        hidden = self._last.inputs[0].flatten(0, -2)
        for projection in self._projections:
            projection.inputs, projection.output = [], None
        return hidden

    @torch.enable_grad()
    def _is_separable(self) -> bool:
        """Whether a token's activations follow from its own outputs of the first layers alone,
        and those reach the parent's output through the last layer alone.
        """
        draw = self.filler.new_empty((8, self.shapes[self.first][0])).normal_
        noise = {name: draw().clone().requires_grad_() for name in self._openers}
        layers = *self._openers.values(), self._last

        def run(filler: float, tokens: list[int]) -> tuple[Tensor, list[Tensor]]:
            self.filler.fill_(filler)
            output = self._call_parent({name: rows[tokens] for name, rows in noise.items()})
            (first,), *others, (_,) = (layer.inputs for layer in layers)
            if not all(first.equal(input) for (input,) in others):
                raise ValueError("The MLP's first layers read different inputs.")
            return self._take_hidden(), [*filter(torch.is_tensor, tree_leaves(output))]

        everyone, chosen = [*range(8)], [5, 2] * 4
        (refilled, _), (hidden, outputs) = run(-0.75, everyone), run(0.5, everyone)
        reordered, other_outputs = run(0.5, chosen)
        return (
            hidden.requires_grad
            and hidden.shape == (8, self.shapes[self.last][1])
            and hidden.equal(refilled)
            and hidden[chosen].allclose(reordered, rtol=0.02, atol=1e-3)
            and all(map(torch.equal, outputs, other_outputs))
        )


def _filled_tensors(module: nn.Module, filler: Tensor) -> dict[str, Tensor | None]:
    """A module's own buffers, and `filler` in place of its parameters, which may be sharded."""
    shape = module.normalized_shape if isinstance(module, nn.LayerNorm) else None
    tensors: dict[str, Tensor | None] = dict.fromkeys(module._parameters | module._buffers)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        tensors[name] = filler.expand(shape or parameter.shape)
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return tensors | {name: buffer.to(filler.device, copy=True) for name, buffer in buffers}


def can_copy(parent: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Whether no wrapper, subclass or inner hook acts on the MLP, as a copy would lose those."""
    for child in parent.children():
        linear = set(filter(is_linear, child.modules()))
        is_attention = linear and linear.isdisjoint(layers)
        if not is_attention and any(map(_has_hooks, child.modules())):
            return False
    return all(
        ("forward" not in vars(part) or is_plain_method(part.forward, part))
        and not (isinstance(part, SparseLayer) and is_users_subclass(part))
        for part in parent.modules()
    )


def _has_hooks(module: nn.Module) -> bool:
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    # ZeRO-3's only gather and free the weights.
    origins = (getattr(hook, "__module__", "") for hook in hooks - {keep_forward_called})
    return not all(origin.startswith("deepspeed.") for origin in origins)
