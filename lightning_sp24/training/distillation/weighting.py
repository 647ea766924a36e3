"""Which tokens the user's loss counts, and how heavily, as its own backward pass shows.

For any cross-entropy, the gradient of a token's log-probabilities sums to minus that token's
weight in the loss. So shifted or smoothed labels, divisors and loss scales need no code here.
Other terms of the same logits, such as an entropy or a divergence, look up no labels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.core.head import is_cross_entropy
from lightning_sp24.internals import pytorch
from lightning_sp24.training.distillation import calls

Edge = tuple[Any, int]
"""A node of autograd's graph, and the place of a tensor among its forward outputs."""
Reader = Callable[[Tensor], Tensor]
"""From the gradient that reaches an edge, the weight in the loss of each row of the logits."""
Readers = list[tuple[Edge, Reader]]
_LOGITS = 2  # their place among the tensors of `token_losses`
_SECOND_TERM = (
    "`distill` counts and scales tokens as the loss's cross-entropy does, and cannot tell that "
    "from another term of the same logits: {}. Mixed labels can be given to one `cross_entropy` "
    "as probabilities. Give any other term a `log_softmax` of its own."
)


def edges_down_to(loss: Tensor, goal: Any) -> list[Edge]:
    """The edges of the loss's graph that are no older than the node `goal`, if it reaches that."""
    pending: list[Edge] = [(loss.grad_fn, loss.output_nr)]
    edges = dict[Edge, None]()
    while pending and goal:
        edge = pending.pop()
        node = edge[0]
        # An older node cannot depend on the goal.
        if node and edge not in edges and node._sequence_nr() >= goal._sequence_nr():
            edges[edge] = None
            pending += node.next_functions
    return list(edges) if any(node is goal for node, _ in edges) else []


def depends(loss: Tensor, output: Tensor) -> bool:
    return bool(edges_down_to(loss, _source(output)[0]))


def find_readers(loss: Tensor, call: calls.Call, logits: Tensor) -> Readers | None:
    """Find each cross-entropy that `loss` takes of `logits`, or None if it does not use them."""
    goal, rows = _source(logits), logits.shape[:-1]
    if not (edges := edges_down_to(loss, goal[0])):
        return None
    labels, readers = call.argument("labels"), Readers()
    # Apart from its decoders, transformers' models take a mean over their labels as they are.
    is_plain_mean = hasattr(call.module, "loss_type") and not calls.is_decoder(call.module)
    is_plain_mean &= getattr(labels, "shape", None) == rows
    for edge in edges:
        node, shape = edge[0], _shape(edge)
        if "CtcLoss" in node.name():  # its tokens are not the rows of the logits
            return []
        if node.name().startswith("LogSoftmaxBackward"):
            dim = node._saved_dim - 2**64 * (node._saved_dim >= 2**63)  # torch gives it unsigned
            paths = _paths(edge, goal) if shape[dim] == logits.shape[-1] else ()
            readers += ((edge, partial(_read_softmax, dim, path[1:])) for path in paths)
        elif is_cross_entropy(node):
            scored = node.next_functions[_LOGITS]
            paths = _paths(scored, goal) if _shape(scored)[-1] == logits.shape[-1] else ()
            read = partial(_read_fused, node.counted, _shape(scored))
            readers += ((edge, partial(read, path)) for path in paths)
        elif node is goal[0] and not shape and is_plain_mean:
            # One compiled graph holds the head and the loss, so only the labels can be seen.
            readers.append((edge, partial(_spread, labels.to(logits.device) >= 0)))
    return _cross_entropies(readers, [node for node, _ in edges], logits.shape[-1])


def fused_reader(readers: Readers, logits: Tensor) -> Any:
    """The node of the one cross-entropy, if that is ours, and takes the logits as they are."""
    ((node, _), _), *others = readers
    is_fused = is_cross_entropy(node) and node.next_functions[_LOGITS] == _source(logits)
    return node if is_fused and not others else None


def _cross_entropies(readers: Readers, nodes: list[Any], classes: int) -> Readers:
    """Those that look up labels or, if none does, those that are linear in their log-softmax."""
    own = {edge[0] for edge, _ in readers}
    labelled, nonlinear, targeted = set(filter(is_cross_entropy, own)), set[Any](), set[Any]()
    for node in nodes:
        inputs, name = _inputs(node), node.name()
        if name.startswith(("NllLoss", "GatherBackward", "IndexBackward")):
            while len(inputs) == 1 and inputs[0] not in own:
                inputs = _inputs(inputs[0])
            labelled.update(own.intersection(inputs) if len(inputs) == 1 else ())
        elif name.startswith("ExpBackward" if len(inputs) == 1 else "MulBackward"):
            nonlinear.update(inputs)
        elif name == "MulBackward0" and own.issuperset(inputs):
            factor = pytorch.constant_operand(node)
            targeted.update(inputs if factor.numel() > classes else ())  # or else class weights
    if labelled & (nonlinear | targeted):
        raise ValueError(_SECOND_TERM.format("both use one `log_softmax`"))
    return [(edge, read) for edge, read in readers if edge[0] in (labelled or own - nonlinear)]


def _inputs(node: Any) -> list[Any]:
    return [below for below, _ in node.next_functions if below]


def _source(logits: Tensor) -> Edge:
    """The edge that makes the logits, behind the cast that accelerate adds after the loss."""
    node: Any = logits.grad_fn
    is_cast = node is not None and node.name().startswith("ToCopyBackward")
    return node.next_functions[0] if is_cast else (node, logits.output_nr)


def _shape(edge: Edge) -> list[int]:
    return edge[0]._input_metadata[edge[1]].shape


def _paths(edge: Edge, goal: Edge) -> Iterator[list[tuple[Edge, int]]]:
    """The ways to `goal` through casts, views and slices. Behind a layer would be features."""
    node, _ = edge
    inputs = [(index, below) for index, below in enumerate(node.next_functions) if below[0]]
    if edge == goal:
        yield []
    elif node._sequence_nr() > goal[0]._sequence_nr() and (
        len(inputs) == 1 or node.name().startswith(("CatBackward", "_DDPSink"))
    ):
        for index, below in inputs:
            if callable(node) or _shape(below) == _shape(edge):
                yield from ([(edge, index), *path] for path in _paths(below, goal))


def _read_softmax(dim: int, path: list[tuple[Edge, int]], gradient: Tensor) -> Tensor:
    weights = gradient.sum(dim, keepdim=True, dtype=torch.float32).abs()
    marks = (weights != 0).to(gradient.dtype).expand_as(gradient)
    for (node, place), index in path:  # each node's own backward takes the rows to where they were
        if callable(node):  # those written in Python, such as DDP's, only pass them on
            moved = node(*(marks if n == place else None for n in range(len(node._input_metadata))))
            marks = moved if isinstance(moved, Tensor) else moved[index]
    return marks.any(-1) * (weights.sum() / weights.count_nonzero().clamp(min=1))


def _read_fused(
    counted: Tensor, shape: list[int], path: list[tuple[Edge, int]], gradient: Tensor
) -> Tensor:
    by_class = (gradient.where(counted, 0) / shape[-1]).view(*shape[:-1], 1)
    return _read_softmax(-1, path, by_class.expand(shape))


def _spread(counted: Tensor, gradient: Tensor) -> Tensor:
    return counted * (gradient.float() / counted.sum().clamp(min=1))


def add_gradient(
    loss: Tensor, logits: Tensor, readers: Readers, term: Callable[[Tensor], Tensor]
) -> Tensor:
    """The loss, whose backward now adds `term(each row's weight)` at the logits."""
    found, (head, place), terms = list[Tensor](), _source(logits), [term]

    def read(source: int, reader: Reader, gradients: tuple[Any, ...]) -> None:
        if gradients[source] is not None:
            found.append(reader(gradients[source]))

    @torch.no_grad()
    def add(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        if not found:
            return gradients
        weights = torch.stack(found)
        found.clear()
        if len(weights) > 1 and weights.count_nonzero(0).max() > 1:
            raise ValueError(_SECOND_TERM.format("two cover the same tokens"))
        # The term holds both models' logits, which must not live as long as the user's loss.
        is_kept = pytorch.keeps_graph()
        gradient = (terms[0] if is_kept else terms.pop())(weights.sum(0))
        total = gradient.to(gradients[place]).add_(gradients[place])
        return *gradients[:place], total, *gradients[place + 1 :]

    for (node, source), reader in readers:
        node.register_prehook(partial(read, source, reader))
    head.register_prehook(add)
    # Beside a compiled or fused loss the logits may get no gradient, and a hook cannot make one.
    is_skipped = node is head or is_cross_entropy(node)
    return loss + logits[..., :0].sum().to(loss.dtype) if is_skipped else loss
