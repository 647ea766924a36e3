"""The documented interface: names, signatures, the fields of reports and command-line flags."""

import contextlib
import inspect
import io
import pkgutil
import re
import runpy
import sys
from unittest import mock

import lightning_sp24
from tests.released import runs


def members(prefix, names):
    return [f"{prefix}{name}" for name in names.split()]


RESULTS = "report plot summary"
CALLABLES = [
    *members("", "convert set_sparsity restore merge_lora prune pack_for_inference Phase"),
    *members("", "save_packed load_packed sparsify24 sparsify24_ste sparsify24_like"),
    *members("Sparse24", "Callback TrainerCallback Session Linear ActivationLinear"),
    *members("Sparse24Callback.", RESULTS),
    *members("Sparse24TrainerCallback.", RESULTS),
    *members("Sparse24Session.", f"{RESULTS} start finish distilled divergence"),
    *members("Sparse24Session.", "state_dict load_state_dict"),
    *members("Sparse24Linear.", "from_dense to_dense"),
    *members("Sparse24ActivationLinear.", "from_dense to_dense"),
    *members("Sparse24Tensor.", "to_dense mask values indices"),
    *members("Sparse24Tensor.", "to_semi_structured from_semi_structured"),
    *members("compat.xformers.", "sparsify24 sparsify24_ste sparsify24_like"),
    *members("compat.torchao.", "semi_structured_sparsify semi_structured_sparsify_like"),
    *members("compat.torchao.", "swap_linear_with_semi_sparse_linear"),
    *members("compat.torchao.", "swap_semi_sparse_linear_with_linear"),
]
OTHER_NAMES = [
    "Sparse24Warning",
    *members("GradientMode.", "STE DENSE SPARSE"),
    *members("compat.xformers.GRADIENT_", "DENSE SP24 STE"),
    *members("compat.xformers.BACKEND_", "CUSPARSELT CUTLASS DENSE"),
    *members("compat.xformers.", "Sparse24Tensor Sparse24TensorCuSparseLt Sparse24TensorCutlass"),
    *members("compat.torchao.", "SemiSparseLinear SemiSparseActivationLinear GRADIENT_TYPE"),
]
COMMANDS = "estimate", "info", "inspect", "prune"
FIELDS = {
    "conversion": "converted skipped other_weights coverage",
    "run": "converted skipped other_weights coverage",
    "summary": "step_seconds speedup is_sparse",
    "packing": "packed skipped dense_bytes packed_bytes",
    "pruning": "pruned skipped refitted not_refitted underfed_experts loss_before loss_after "
    "output_error calibration_batches held_out_batches seconds",
}


def find(name):
    return pkgutil.resolve_name(f"lightning_sp24.{name}")


def signature(name):
    """Each parameter by its name, as in "KEYWORD_ONLY = None". One with no default has no "="."""
    return {
        key: parameter.kind.name
        + ("" if parameter.default is parameter.empty else f" = {parameter.default!r}")
        for key, parameter in inspect.signature(find(name)).parameters.items()
    }


def flags(command):
    with (
        mock.patch.object(sys, "argv", ["lightning_sp24", command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("lightning_sp24", run_name="__main__")
    return sorted(set(re.findall(r"--[a-z0-9-]+", text.getvalue())))


def describe():
    return {
        "signatures": {name: signature(name) for name in CALLABLES},
        "flags": {command: flags(command) for command in COMMANDS},
    }


def reports():
    """One of each kind, by its key in `FIELDS`."""
    session = runs.fit_in_a_session(runs.Model(), {"recipe": "sparse", "exclude": "mlp.2"}, ".")
    model = runs.Model()
    return {
        "conversion": lightning_sp24.convert(runs.Model(), exclude="mlp.2"),
        "run": session.report(),
        "summary": session.summary(),
        "pruning": lightning_sp24.prune(model, runs.examples(model)),
        "packing": lightning_sp24.pack_for_inference(model.bfloat16()),
    }


def read(kind, report):
    """The documented fields as plain values. Layers and weights go by their names."""
    fields = {name: getattr(report, name) for name in FIELDS[kind].split()}
    if "coverage" in fields:
        for name in ("converted", "skipped", "other_weights"):
            fields[name] = [entry.name for entry in fields[name]]
    return fields
