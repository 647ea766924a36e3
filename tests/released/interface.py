"""The public interface as text: names, signatures, operator schemas and command-line flags."""

import contextlib
import dataclasses
import inspect
import io
import re

import torch

import lightning_sp24
from lightning_sp24 import cli
from tests.released import runs

CALLBACKS = ("Sparse24Callback", "Sparse24TrainerCallback")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [[it.name, it.kind.name, repr(it.default)] for it in parameters]


def own_members(cls):
    """The public ones that come from this package, and not from torch or a trainer."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_sp24")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return sorted(set(re.findall(r"--[a-z-]+", text.getvalue())))


def describe():
    names = [*lightning_sp24.__all__, *CALLBACKS]
    public = {name: getattr(lightning_sp24, name) for name in names}
    report = lightning_sp24.convert(model := runs.Model().bfloat16())
    for result in (report, report.layers[0], lightning_sp24.pack_for_inference(model)):
        public[type(result).__name__] = type(result)

    members = {name: own_members(it) for name, it in public.items() if inspect.isclass(it)}
    signatures = {}
    for name, it in public.items():
        if name in names and name not in ("GradientMode", "Sparse24Warning", "Sparse24Tensor"):
            signatures[name] = signature(it)
        for member in members.get(name, ()):
            if inspect.isroutine(method := getattr(it, member, None)):
                signatures[f"{name}.{member}"] = signature(method)

    operators = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("lightning_sp24")]
    packets = (getattr(torch.ops.lightning_sp24, name.partition("::")[2]) for name in operators)
    return {
        "names": names,
        "members": members,
        "signatures": signatures,
        "operators": sorted(str(packet.default._schema) for packet in packets),
        "flags": {command: flags(command) for command in ("estimate", "info", "inspect")},
    }
