"""One training run's sparsity, driven by a trainer's events.

The phase and the masks change only when a training batch begins. So evaluation always sees the
model that the last step trained, and never changes the run.
"""

import warnings

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sp24 import backends, ops
from lightning_sp24.errors import Sparse24Warning
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn.convert import listing, prune_used_layers
from lightning_sp24.nn.linear import SparseLayer, make_dense
from lightning_sp24.training import statistics
from lightning_sp24.training.optimizer_hooks import OptimizerHooks
from lightning_sp24.training.options import Options
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Timeline


class Controller:
    def __init__(self, options: Options, model: nn.Module, total_steps: int | None) -> None:
        """Check everything, then convert the model. It stays dense until `begin_batch`."""
        self._timeline = Timeline.resolve(options.phases, total_steps)
        converter = options.converter
        decisions = converter.selection.decide(model)
        chosen = {decision.name: decision.module for decision in decisions if decision.target}
        for module in chosen.values():
            backends.check_device(converter.backend, next(module.parameters()).device)

        self._was_sparse = {name for name in chosen if isinstance(chosen[name], SparseLayer)}
        self.report = converter.apply(model, decisions, GradientMode.STE)
        self._layers = {n: layer for n, layer in chosen.items() if isinstance(layer, SparseLayer)}
        self._weights = {
            n: layer for n, layer in self._layers.items() if layer.sp24.target == "weight"
        }
        for layer in self._layers.values():
            layer.sp24.enabled = False

        self._phase = BEFORE_FIRST_PHASE
        self._phase_index = -1
        self._mask_step: int | None = None
        self._previous_masks: dict[str, Tensor] = {}
        self._calls_at_decay: dict[str, int] = {}
        self._checked_calls = False
        self._hooks = OptimizerHooks(self)

    def begin_batch(self, step: int, ends_step: bool, measured: bool) -> None:
        """A micro-batch of optimizer step `step` is about to run.

        `ends_step` says that the update follows it, and `measured` that `measure` follows that.
        """
        self._phase_index = self._timeline.index_at(step)
        self._phase = self._timeline.phase_at(step)
        gradient = GradientMode(self._phase.gradient)
        for layer in self._layers.values():
            state = layer.sp24
            state.enabled, state.gradient = self._phase.enabled, gradient
            state.usage.follow(layer.weight.device)
            if state.target == "activation":
                state.usage.measure_energy = measured and ends_step
            else:
                state.holds_mask = True
                # What no optimizer owns can change at any time, as an averaged teacher does.
                state.caches = layer.weight.requires_grad
                state.drops_cache_in_backward = ends_step

        mask_step = self._timeline.mask_step(step)
        if mask_step != self._mask_step:
            self._mask_step = mask_step
            self._expire_masks()

    def weights_changed(self) -> None:
        """Weights may have been written in a way that the layers cannot see."""
        for layer in self._weights.values():
            layer.sp24.drop_cache()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._phase.enabled:
            return
        owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
        updated = [name for name, layer in self._layers.items() if id(layer.weight) in owned]
        self._choose_missing_masks()
        if not self._checked_calls and any(
            self._layers[n].weight.grad is not None for n in updated
        ):
            self._check_calls()
        if self._phase.masked_decay:
            # A fused optimizer unscales fp16 gradients itself, inside its step.
            self._add_masked_decay(updated, getattr(optimizer, "grad_scale", None))
        self.weights_changed()

    def after_update(self) -> None:
        self.weights_changed()

    def measure(self) -> statistics.Statistics:
        running = {
            name: layer
            for name, layer in self._layers.items()
            if self._phase.enabled and layer.sp24.usage.calls
        }
        overall, by_layer = statistics.measure(
            running, self._previous_masks, self.report.model_parameters
        )
        position = {
            "sp24/enabled": float(self._phase.enabled),
            "sp24/phase": float(self._phase_index),
        }
        return statistics.Statistics(position | overall, by_layer)

    def finish(self, prune: bool) -> None:
        """Hand the model back with its original classes, pruned if the last phase was sparse."""
        self._hooks.remove()
        if prune:
            prune_used_layers(self._weights, trained=True)
        for name, layer in self._layers.items():
            layer.sp24.release()
            layer.sp24.usage.measure_energy = False
            # Sparse activations are not a property of the weights, so their layers have to stay.
            still_needed = layer.sp24.target == "activation" and layer.sp24.enabled
            if not (still_needed or name in self._was_sparse):
                make_dense(layer)

    def _expire_masks(self) -> None:
        self._previous_masks = {}
        for name, layer in self._weights.items():
            state = layer.sp24
            if self._phase.enabled and state.mask is not None:
                self._previous_masks[name] = state.mask
            state.mask = None
            state.drop_cache()
            # An eager layer chooses its mask in the pass that packs it. A compiled one could not
            # keep what it chose.
            if self._phase.enabled and not state.ran_eagerly:
                _choose_mask(layer)
            state.ran_eagerly = False

    def _choose_missing_masks(self) -> None:
        """A layer that this step did not call still takes its mask from this step's weights."""
        for layer in self._weights.values():
            if layer.sp24.mask is None:
                _choose_mask(layer)

    def _check_calls(self) -> None:
        self._checked_calls = True
        cause = "The model may read their weights directly, as fused kernels do"
        unused = [name for name, layer in self._layers.items() if not layer.sp24.usage.calls]
        if len(unused) == len(self._layers):
            raise RuntimeError(
                f"No converted layer was called in the first sparse step, so training would stay "
                f"dense: {listing(self._layers)}. {cause}. Turn that off, or select other layers."
            )
        if unused:
            warnings.warn(
                f"These converted layers were not called in the first sparse step: "
                f"{listing(unused)}. {cause}. They stay dense unless they are called later.",
                Sparse24Warning,
                stacklevel=2,
            )

    def _add_masked_decay(self, names: list[str], grad_scale: Tensor | None) -> None:
        for name in names:
            layer = self._layers[name]
            state, grad = layer.sp24, layer.weight.grad
            # Nested optimizers report one step twice. Only a new forward pass makes a new gradient.
            is_new = state.usage.calls > self._calls_at_decay.get(name, 0)
            if state.mask is not None and grad is not None and is_new:
                self._calls_at_decay[name] = state.usage.calls
                weight = layer.matrix.detach()
                ops.add_masked_decay_(
                    layer.oriented(grad),
                    weight if grad_scale is None else weight * grad_scale,
                    state.mask,
                    self._phase.masked_decay,
                    state.backend,
                )


def _choose_mask(layer: SparseLayer) -> None:
    layer.sp24.mask = ops.select_mask(layer.matrix, layer.sp24.rule, layer.sp24.backend)
