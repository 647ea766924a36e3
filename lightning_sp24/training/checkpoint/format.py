"""What is stored beside a masked model so that its run can continue.

The stored form holds only primitives and plain tensors. It is described in docs/checkpoints.md, and
promised for good: a change needs a new `FORMAT`, and a reader for the old one.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, get_origin

import torch
from torch import Tensor, nn

from lightning_sp24.core.config import LayerConfig
from lightning_sp24.errors import listing
from lightning_sp24.pruning.in_run.saved import SavedCalibration
from lightning_sp24.training.checkpoint import migration
from lightning_sp24.training.options import Options
from lightning_sp24.training.recipes import Recipe
from lightning_sp24.training.schedule import Timeline
from lightning_sp24.weights.saved import SavedLayer
from lightning_sp24.weights.store import features

FORMAT = 8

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
class SavedRun:
    seed: int
    step: int
    """The last optimizer step that began, or -1."""
    phase: int
    starts: list[int]
    """The step at which each phase starts."""
    recipe: Recipe
    layers: dict[str, SavedLayer] = field(repr=False)
    calibration: SavedCalibration | None = field(default=None, repr=False)
    teacher: dict | None = field(default=None, repr=False)  # type: ignore[type-arg]
    """The tensors of the model that `distill=True` has kept, by name."""
    sparse_operands: dict[str, bool] = field(default_factory=dict)
    """For each shape of MLP, whether each of its operands was last found sparse enough to prune."""
    bystanders: list[str] = field(default_factory=list)
    """The frozen, trained layers that the default recipe has left out."""
    steps_taken: int | None = None
    """The steps that a session has finished. It can be saved in the middle of one."""
    begins_unheard: bool = False
    """Whether a session hears no training call, and so begins each step as the last one ends."""

    @property
    def awaits_sparsity(self) -> bool:
        """Whether the layers that were dense at the start all still are."""
        used = [layer.used for layer in self.layers.values() if layer.trained and not layer.fixed]
        return bool(used) and not any(used)

    def to_dict(self) -> dict[str, Any]:
        layers = {name: dict(vars(layer)) for name, layer in self.layers.items()}
        calibration = self.calibration and dict(vars(self.calibration))
        parts = {"recipe": dict(vars(self.recipe)), "layers": layers, "calibration": calibration}
        stored = {"format": FORMAT, **vars(self), **parts}
        return stored | {"checksum": checksum(stored)}

    @classmethod
    def from_dict(cls, stored: object, options: Options) -> Self:
        """Reads and checks a stored state of any format, for a run with these `options`."""
        if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
            raise damaged("it has no format version")
        if stored["format"] > FORMAT:
            raise CheckpointError(
                f"This checkpoint's lightning_sp24 state has format {stored['format']}, and this "
                f"version reads formats up to {FORMAT}. Upgrade lightning_sp24."
            )
        is_checked = stored["format"] == FORMAT or "checksum" in stored
        known = dict(stored) if is_checked else migration.to_current(stored, options)
        known.setdefault("begins_unheard", False)
        if known.get("calibration") is not None:
            known["calibration"] = _read(SavedCalibration, known["calibration"], "its calibration")
        if isinstance(known.get("recipe"), Mapping):
            known["recipe"] = {"frozen_gemms": None, **known["recipe"]}
        known["recipe"] = _read(Recipe, known.get("recipe"), "its recipe")
        run = _read(cls, known, "it")
        if run.steps_taken not in (None, run.step, run.step + 1):
            raise damaged("it has no valid 'steps_taken'")
        if not run.starts or not all(isinstance(step, int) and step >= 0 for step in run.starts):
            raise damaged("it has no valid 'starts'")
        if not all(isinstance(tensor, Tensor) for tensor in (run.teacher or {}).values()):
            raise damaged("it has no valid 'teacher'")
        layers = {}
        for name, entry in run.layers.items():
            layers[name] = _read(SavedLayer, entry, f"the entry for {name}")
            if fault := layers[name].fault():
                raise damaged(f"the entry for {name} {fault}")
        if run.calibration is not None and not run.calibration.fits(layers):
            raise damaged("its calibration does not fit its layers")
        content = {key: value for key, value in stored.items() if key != "checksum"}
        if is_checked and stored.get("checksum") != checksum(content):
            raise damaged("it does not match its checksum")
        return replace(run, layers=layers)

    def check_timeline(self, timeline: Timeline, total_steps: int | None) -> None:
        """Refuses to continue in a run so much shorter that its end, or a phase, has passed."""
        steps = self.step + 1 if self.steps_taken is None else self.steps_taken
        skips = timeline.position(steps).index > self.phase + 1
        has_moved = len(self.starts) == len(timeline.starts) and self.starts != [*timeline.starts]
        if has_moved and (skips or steps >= (total_steps or math.inf)):
            raise CheckpointError(
                f"The checkpoint has taken {steps} steps, with phases from steps {self.starts}. A "
                f"run of {total_steps} moves those to {[*timeline.starts]}, so one would never be "
                "trained as planned. Give the whole run's length, with the steps already taken."
            )

    def check_layers(self, chosen: Mapping[str, tuple[nn.Module, LayerConfig]]) -> None:
        """Refuses to continue in a run that has `chosen` other layers, or other patterns."""
        saved = {
            name: _describe(layer.target, layer.in_features, layer.out_features, layer.transposable)
            for name, layer in self.layers.items()
        }
        current = {
            name: _describe(config.target, *features(module), config.rule.transposable)
            for name, (module, config) in chosen.items()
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


def checksum(value: object, crc: int = 0) -> int:
    """CRC-32 over nested primitives and tensors, wherever those are."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            crc = checksum(value[key], checksum(key, crc))
        return crc
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return zlib.crc32(data.data, checksum(f"{value.dtype} {list(value.shape)}", crc))
    return zlib.crc32(repr(value).encode(), crc)


def _describe(target: str | None, in_features: int, out_features: int, transposable: bool) -> str:
    pattern = "" if target != "weight" else "transposable " if transposable else "rowwise "
    return f"{in_features} -> {out_features}, {pattern}{target}"


def _read(cls: Any, stored: object, subject: str) -> Any:
    if not isinstance(stored, Mapping):
        raise damaged(f"{subject} is a {type(stored).__name__}")
    for wanted in fields(cls):
        origin = get_origin(wanted.type)
        expected: Any = origin if origin in (list, dict) else wanted.type
        if wanted.name not in stored or not isinstance(stored[wanted.name], expected):
            raise damaged(f"{subject} has no valid {wanted.name!r}")
    return cls(**{wanted.name: stored[wanted.name] for wanted in fields(cls)})
