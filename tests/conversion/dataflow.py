"""What each linear layer of a model really does, found by following its output through a run.

The model is built on the meta device, at its real widths. Every product then gives noise of the
right shape, so that code which branches on values runs, with no weights and little arithmetic.
"""

import contextlib
from collections import defaultdict

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm"}
MIXING = PRODUCTS | {"_scaled_dot_product_flash_attention_for_cpu", "cumsum", "grid_sampler_2d"}
CHOOSING = {"topk", "sort", "argmax", "argmin"}
SHAPE_ONLY = {"new_zeros", "new_ones", "new_empty", "new_full", "zeros_like", "empty_like"}
COPIES = {"_to_copy", "clone", "index"}
LINEAR = nn.Linear | transformers.Conv1D


def without_weights(model):
    """Gives a model of the meta device constant tensors on the CPU, which take no memory."""
    made = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            constant = torch.ones((), dtype=weight.dtype).expand(weight.shape)
            if name.startswith("original"):  # weight_norm's kernel ignores strides
                constant = constant.contiguous()
            made.setdefault(weight, nn.Parameter(constant, requires_grad=False))
            module._parameters[name] = made[weight]
        for members in (module._buffers, vars(module)):
            for name, tensor in members.items():
                if torch.is_tensor(tensor) and tensor.is_meta:
                    members[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return model.eval()


class Dataflow(TorchDispatchMode):
    """Follows each layer's output as far as the next weight matrix."""

    def __init__(self, model):
        super().__init__()
        self.inside = []  # the layers that are being called
        self.layers = {
            module: name for name, module in model.named_modules() if isinstance(module, LINEAR)
        }
        self.weights = WeakIdKeyDictionary(
            {weight.untyped_storage(): () for weight in model.parameters()}
        )
        for layer in self.layers:
            self.weights[layer.weight.untyped_storage()] = (layer,)
        self.sources = WeakIdKeyDictionary()  # of each storage
        self.called, self.read = set(), set()  # read: its weight is used outside its own call
        self.chooses, self.mixes = set(), set()  # its output reaches a top-k, or other tokens
        self.feeds = defaultdict(set)  # the layers that its output reaches; None for other weights

    def run(self, module, inputs):
        with contextlib.ExitStack() as hooks, torch.no_grad(), self:
            for layer in filter(self.layers.__contains__, module.modules()):
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            return module(**inputs)

    def sources_of(self, values):
        return set().union(*(self.sources.get(storage, ()) for storage in storages(values)))

    def _enter(self, layer, inputs):
        self.called.add(layer)
        self.inside.append(layer)

    def _leave(self, layer, inputs, output):
        self.inside.pop()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in SHAPE_ONLY or function.is_view:
            return function(*args, **kwargs)
        sources = self.sources_of((args, kwargs))
        weights = [self.weights[storage] for storage in storages(args) if storage in self.weights]
        layers = {layer for found in weights for layer in found}
        self.read |= layers - set(self.inside)
        if name == "_grouped_mm":  # whose meta kernel takes bf16 only
            result = torch.rand(len(args[0]), args[1].shape[-1], dtype=args[0].dtype)
        elif name in PRODUCTS:
            meta = function(
                *tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs
            )
            result = torch.rand(meta.shape[-1]).to(meta.dtype).expand(meta.shape).contiguous()
        elif weights and not sources and name in COPIES and args[0].dim() > 1:
            meta = args[0].to("meta")
            shape = function(meta, *args[1:]).shape if name == "index" else meta.shape
            result = torch.ones((), dtype=kwargs.get("dtype", meta.dtype)).expand(shape)
            self.weights[result.untyped_storage()] = tuple(layers)
        else:
            result = function(*args, **kwargs)
        is_depthwise = name == "convolution" and args[1].shape[1] == 1
        if name in PRODUCTS and weights and not is_depthwise:
            layers = set(self.inside[-1:]) or layers
            for source in sources:
                self.feeds[source] |= layers or {None}
            sources = layers
        elif name in MIXING:
            self.mixes |= sources
        elif name in CHOOSING:
            self.chooses |= sources
        for storage in storages(result):
            is_float = tree_leaves(result)[0].is_floating_point()
            self.sources[storage] = sources if is_float else set()
        return result


def storages(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)]
