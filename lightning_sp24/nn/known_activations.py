"""The modules and functions that compute one of the kernels' activations."""

import math
from functools import partial

import torch.nn.functional as F
from torch import nn

from lightning_sp24.activations import Activation
from lightning_sp24.nn.guards import Guards, full_name, is_unpatched

_WRAPPERS = {"transformers.activations.GELUActivation", "transformers.activations.GELUTanh"}
_KNOWN = {
    "torch._C._nn.gelu": Activation.GELU,
    "torch.nn.functional.relu": Activation.RELU,
    "torch.nn.functional.silu": Activation.SILU,
    "torch.nn.modules.activation.GELU": Activation.GELU,
    "torch.nn.modules.activation.ReLU": Activation.RELU,
    "torch.nn.modules.activation.SiLU": Activation.SILU,
    "torch.relu": Activation.RELU,
    "transformers.activations.AccurateGELUActivation": Activation.GELU_TANH,
    "transformers.activations.FastGELUActivation": Activation.GELU_TANH,
    "transformers.activations.GELUActivation._gelu_python": Activation.GELU,
    "transformers.activations.GELUTanh._gelu_tanh_python": Activation.GELU_TANH,
    "transformers.activations.NewGELUActivation": Activation.GELU_TANH,
    "transformers.activations.ReLUSquaredActivation": Activation.SQUARED_RELU,
    "transformers.activations.SiLUActivation": Activation.SILU,
}
_FUNCTIONAL = {"gelu": Activation.GELU, "relu": Activation.RELU, "silu": Activation.SILU}
_GELUS = {None: Activation.GELU, "none": Activation.GELU, "tanh": Activation.GELU_TANH}


def identify(function: object, guards: Guards) -> Activation | None:
    """The activation that a callable computes for as long as `guards` hold, if it is known."""
    name, settings = "" if isinstance(function, type) else full_name(function), {}
    if isinstance(function, partial):
        name, settings = full_name(function.func), function.keywords
    elif isinstance(function, nn.Module):
        name, settings = full_name(type(function)), vars(function)
        guards.expect_plain_call(function)
        called = {key: _KNOWN.get(full_name(guards.pin_attribute(F, key))) for key in _FUNCTIONAL}
        if called != _FUNCTIONAL or not is_unpatched(type(function)):
            return None
        if name in _WRAPPERS:
            return identify(guards.pin_attribute(function, "act"), guards)
    activation = _KNOWN.get(name)
    if name.endswith("AccurateGELUActivation"):
        factor = guards.pin_attribute(function, "precomputed_constant")
        return activation if factor == math.sqrt(2 / math.pi) else None
    if activation is Activation.GELU:
        guards.expect_item(settings, "approximate", approximate := settings.get("approximate"))
        return _GELUS.get(approximate)
    return activation
