"""What is stored beside a masked model so that its run can continue.

The stored form holds only primitives and plain tensors. It is described in docs/checkpoints.md, and
promised for good: a change needs a new `FORMAT`, and a reader for the old one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, get_origin

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.nn.convert import listing
from lightning_sp24.nn.selection import Decision
from lightning_sp24.nn.structure import features
from lightning_sp24.rules import Rule
from lightning_sp24.training.reconstruction import gram_shape

FORMAT = 3
_NEW_IN_FORMAT_2 = ("calibration", "input_norms", "kept")
OUTPUTS = ":outputs"
"""Added to a layer's name, it names the Gram matrix of its output gradients."""
SAMPLE_DTYPE = torch.bfloat16

START_AFRESH = (
    "To start a new run from this checkpoint's masked weights, load them into the model and train "
    "without resuming."
)


class CheckpointError(ValueError):
    """The sparsity state of a checkpoint cannot be used. Nothing has been changed."""


def damaged(fault: str) -> CheckpointError:
    return CheckpointError(
        f"The lightning_sp24 state in this checkpoint is damaged: {fault}. Resume from another "
        f"checkpoint. {START_AFRESH}"
    )


@dataclass(frozen=True)
class SavedLayer:
    target: str
    out_features: int
    in_features: int
    transposable: bool
    enabled: bool
    used: bool
    """Whether the layer has been called. One that has not is saved unmasked."""
    fixed: bool
    """Whether the mask was read from the weight's zeros, never to change."""
    mask: Tensor | None = None
    previous_mask: Tensor | None = None
    pruned: Tensor | None = None
    """The values that the mask hides, or None if they are all zero."""
    pruned_average: Tensor | None = None
    """The same, of the weights that a weight-averaging callback keeps."""
    input_norms: Tensor | None = None
    """What calibration found, by which every later mask weighs the columns."""
    kept: Tensor | None = None
    """The values that the mask keeps, if calibration changed a weight that is not being saved."""

    def fault(self) -> str | None:
        if self.target not in ("weight", "activation"):
            return f"has the target {self.target!r}"
        shape = masks.compact_shape(self.out_features, self.in_features)
        for mask in (self.mask, self.previous_mask):
            if mask is not None and (mask.dtype != torch.int16 or mask.shape != shape):
                return f"has a {mask.dtype} mask of shape {tuple(mask.shape)}"
        hidden = 0
        if self.mask is not None:
            both_ways = [self.mask, masks.transpose(self.mask)]
            if not all(masks.rows_fit(mask).all() for mask in both_ways[: 1 + self.transposable]):
                return "has a mask that is not 2:4"
            hidden = self.out_features * self.in_features - int(masks.count(self.mask))
        for values in (self.pruned, self.pruned_average):
            if values is not None and not (
                values.is_floating_point() and values.shape == (hidden,)
            ):
                return f"has {values.numel()} {values.dtype} values for {hidden} pruned weights"
        kept = self.out_features * self.in_features - hidden
        if self.kept is not None and (self.mask is None or self.kept.shape != (kept,)):
            return f"has {self.kept.numel()} values for {kept} kept weights"
        norms = self.input_norms
        if norms is not None and not (norms.shape == (self.in_features,) and (norms > 0).all()):
            return "has no positive norm for each input"
        return None


@dataclass(frozen=True)
class SavedCalibration:
    """What has been collected by a run that has yet to prune."""

    steps: int
    widest: int | None
    sources: dict[str, str]
    grams: dict[str, Tensor]
    samples: dict[str, Tensor]
    """Inputs of each MLP that is to be refitted, by the name of its first layer."""

    def fits(self, layers: Mapping[str, SavedLayer]) -> bool:
        features = {name: it.in_features for name, it in layers.items()}
        features |= {name + OUTPUTS: it.out_features for name, it in layers.items()}
        if not set(self.sources.values()) == self.grams.keys() <= features.keys():
            return False
        samples_fit = all(
            isinstance(rows, Tensor)
            and rows.dtype == SAMPLE_DTYPE
            and rows.shape[1:] == (features.get(name),)
            for name, rows in self.samples.items()
        )
        return samples_fit and all(
            isinstance(gram, Tensor)
            and gram.dtype == torch.float32
            and self.widest
            and gram.shape == gram_shape(features[name], self.widest, name.endswith(OUTPUTS))
            for name, gram in self.grams.items()
        )


@dataclass(frozen=True)
class SavedRun:
    seed: int
    step: int
    """The last optimizer step that began, or -1."""
    phase: int
    starts: list[int]
    """The step at which each phase starts."""
    layers: dict[str, SavedLayer] = field(repr=False)
    calibration: SavedCalibration | None = field(default=None, repr=False)

    @property
    def awaits_sparsity(self) -> bool:
        """Whether the layers that were dense at the start all still are."""
        used = [layer.used for layer in self.layers.values() if not layer.fixed]
        return bool(used) and not any(used)

    def to_dict(self) -> dict[str, Any]:
        layers = {name: dict(vars(layer)) for name, layer in self.layers.items()}
        calibration = self.calibration and dict(vars(self.calibration))
        return {"format": FORMAT, **vars(self), "layers": layers, "calibration": calibration}

    @classmethod
    def from_dict(cls, stored: object) -> Self:
        if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
            raise damaged("it has no format version")
        if stored["format"] > FORMAT:
            raise CheckpointError(
                f"This checkpoint's lightning_sp24 state has format {stored['format']}, and this "
                f"version reads formats up to {FORMAT}. Upgrade lightning_sp24."
            )
        absent = dict.fromkeys(_NEW_IN_FORMAT_2 if stored["format"] == 1 else ())
        calibration = stored.get("calibration")
        if calibration is not None:
            new_in_format_3: dict[str, Any] = {"samples": {}} if stored["format"] < 3 else {}
            calibration = _read(SavedCalibration, calibration, "its calibration", new_in_format_3)
            stored = {**stored, "calibration": calibration}
        run = _read(cls, stored, "it", absent)
        if not run.starts or not all(isinstance(it, int) and it >= 0 for it in run.starts):
            raise damaged("it has no valid 'starts'")
        layers = {}
        for name, entry in run.layers.items():
            layers[name] = _read(SavedLayer, entry, f"the entry for {name}", absent)
            if fault := layers[name].fault():
                raise damaged(f"the entry for {name} {fault}")
        if calibration is not None and not calibration.fits(layers):
            raise damaged("its calibration does not fit its layers")
        return replace(run, layers=layers)

    def check_layers(self, chosen: Iterable[Decision], rules: Mapping[str, Rule]) -> None:
        """`chosen` are the layers of the run that wants to continue this one."""
        saved = {
            name: _describe(it.target, it.in_features, it.out_features, it.transposable)
            for name, it in self.layers.items()
        }
        current = {
            it.name: _describe(it.target, *features(it.module), rules[it.name].transposable)
            for it in chosen
        }
        differences = [
            f"{name} (saved: {saved.get(name, 'dense')}; now: {current.get(name, 'dense')})"
            for name in saved | current
            if saved.get(name) != current.get(name)
        ]
        if differences:
            raise CheckpointError(
                f"This checkpoint's lightning_sp24 state is for other layers: "
                f"{listing(differences, 4)}. Resume with the `layers`, `exclude`, `pattern` and "
                f"`recipe` that wrote it. {START_AFRESH}"
            )


def pruned_values(matrix: Tensor, mask: Tensor) -> Tensor | None:
    """The entries that `mask` hides, row by row and on the CPU, or None if they are all zero."""
    values = matrix[~masks.expand(mask.to(matrix.device), *matrix.shape)]
    return values.cpu() if values.any() else None


def with_pruned_values(matrix: Tensor, mask: Tensor, values: Tensor | None) -> Tensor:
    """A copy of `matrix` with `values` where `mask` hides it: the inverse of `pruned_values`."""
    hidden = ~masks.expand(mask.to(matrix.device), *matrix.shape)
    if values is None:
        return matrix.masked_fill(hidden, 0)
    return matrix.masked_scatter(hidden, values.to(matrix))


def _describe(target: str | None, in_features: int, out_features: int, transposable: bool) -> str:
    pattern = "" if target != "weight" else "transposable " if transposable else "rowwise "
    return f"{in_features} -> {out_features}, {pattern}{target}"


def _read(cls: Any, stored: object, subject: str, defaults: Mapping[str, Any]) -> Any:
    if not isinstance(stored, Mapping):
        raise damaged(f"{subject} is a {type(stored).__name__}")
    stored = {**defaults, **stored}
    for wanted in fields(cls):
        origin = get_origin(wanted.type)
        expected: Any = origin if origin in (list, dict) else wanted.type
        if wanted.name not in stored or not isinstance(stored[wanted.name], expected):
            raise damaged(f"{subject} has no valid {wanted.name!r}")
    return cls(**{wanted.name: stored[wanted.name] for wanted in fields(cls)})
