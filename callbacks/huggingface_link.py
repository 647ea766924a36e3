"""What the HuggingFace Trainer does not offer its callbacks. Every use of its internals is here.

Events are given neither the Trainer nor the folder that it resumed from, and none announces a
save. `on_save` comes too late: by then the checkpoint looks complete, and older ones are deleted.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer_callback import DefaultFlowCallback

from lightning_sp24.conversion.structure import clean_name, uncompiled
from lightning_sp24.errors import listing
from lightning_sp24.internals import huggingface, pytorch
from lightning_sp24.nn.guards import full_name
from lightning_sp24.patches import Patch
from lightning_sp24.training.checkpoint.format import SavedRun, damaged
from lightning_sp24.training.options import Options

STATE_FILE = "lightning_sp24.pt"
_MARK = "lightning_sp24"
_SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"


class TrainerLink:
    def __init__(self, trainer: Trainer, resumed_from: str | None) -> None:
        self.trainer = trainer
        self.resumed_from = resumed_from

    @classmethod
    def to_caller(cls) -> Self:
        """The link to the `Trainer.train` call that is sending the current event."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "train" and "resume_from_checkpoint" in frame.f_locals:
                trainer = frame.f_locals.get("self")
                if isinstance(trainer, Trainer) and hasattr(trainer, _SAVE_OPTIMIZER):
                    return cls(trainer, frame.f_locals["resume_from_checkpoint"])
            frame = frame.f_back
        raise RuntimeError(
            "lightning_sp24 cannot reach the Trainer, so it could neither save nor resume the run. "
            "Start it with `Trainer.train`, or put your own loop inside a Sparse24Session."
        )

    def move_ahead_of_loggers(self, callback: TrainerCallback) -> None:
        """Puts the callback before the loggers, or they would run too early for its statistics."""
        handler = self.trainer.callback_handler
        others = [other for other in handler.callbacks if other is not callback]
        place = int(bool(others) and isinstance(others[0], DefaultFlowCallback))
        # A new list, because the handler is iterating over the old one.
        handler.callbacks = [*others[:place], callback, *others[place:]]

    def tensorboard_writers(self) -> list[Any]:
        callbacks = self.trainer.callback_handler.callbacks
        return [writer for logger in callbacks if (writer := getattr(logger, "tb_writer", None))]

    def load_renamed_weights(self, folder: str) -> None:
        """Loads the keys that transformers renamed as it saved, and the Trainer's reload skips."""
        trained: Any = self.trainer.model
        model: Any = uncompiled(trained)
        has_adapters = getattr(model, huggingface.HAS_OWN_ADAPTERS, False)
        # FSDP, DeepSpeed and adapters reload files of their own.
        is_sharded = self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled
        if is_sharded or has_adapters or not isinstance(model, PreTrainedModel):
            return
        stored = set[str]()
        for file in Path(folder).glob("model*.safetensors"):
            with safe_open(file, "pt") as tensors:
                stored.update(tensors.keys())
        keys = {clean_name(key): key for key in model.state_dict(keep_vars=True)}
        if not (skipped := sorted(set(map(clean_name, stored)) - set(keys))):
            return
        load: Any = type(model).from_pretrained
        loaded, info = load(folder, config=copy.deepcopy(model.config), output_loading_info=True)
        if info["missing_keys"]:
            raise RuntimeError(
                f"The Trainer has not loaded {listing(skipped)} from {folder}, as the model has no "
                "such keys, and from_pretrained cannot rename them either."
            )
        weights = {keys[key]: value for key, value in loaded.state_dict().items() if key in keys}
        model.load_state_dict(weights, strict=False)

    def load(self, options: Options) -> SavedRun | None:
        state: Any = self.trainer.state
        # A run without the callback copies the mark into its own checkpoints, under later steps.
        mark = state.stateful_callbacks.get(_MARK, {})
        if self.resumed_from is None or mark.get("step") != state.global_step:
            return None
        path = Path(self.resumed_from, STATE_FILE)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # a broken file can fail in many ways
            raise damaged(f"{path} cannot be read ({type(error).__name__})") from error
        saved = SavedRun.from_dict(stored, options)
        if saved.step != mark["began"]:
            raise damaged(f"{path} was written at another step")
        return saved

    def save_with_optimizer(self, collect: Callable[[], SavedRun | None]) -> None:
        """Call `collect` on every rank whenever the optimizer is saved, and write what it gives."""
        trainer: Any = self.trainer

        def save_both(
            save: Callable[..., None], output_dir: str, *args: Any, **kwargs: Any
        ) -> None:
            save(output_dir, *args, **kwargs)
            if (saved := collect()) is not None:
                torch.save(saved.to_dict(), Path(output_dir, STATE_FILE))
                mark = {"step": trainer.state.global_step, "began": saved.step}
                trainer.state.stateful_callbacks[_MARK] = mark

        Patch(trainer, _SAVE_OPTIMIZER, save_both)

    def mix_losses(self, mix: Callable[[Any, float], Any]) -> None:
        """Passes each loss through `mix`, with its share of the step if it is scaled to that."""
        trainer: Any = self.trainer

        def mixed(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loss = compute(*args, **kwargs)
            # As `training_step` decides whether to divide the loss for accumulation.
            if (is_scaled := getattr(trainer, "loss_is_scaled_for_ga", None)) is None:
                is_counted = kwargs.get("num_items_in_batch") is not None
                is_scaled = (is_counted and trainer.model_accepts_loss_kwargs) or bool(
                    trainer.compute_loss_func
                )
            steps = getattr(trainer, "current_gradient_accumulation_steps", 1)
            return mix(loss, 1 / steps if is_scaled else 1)

        Patch(trainer, "compute_loss", mixed)

    def spare_unread_outputs(self) -> None:
        """Spares accelerate its fp32 copy of the logits, in calls that read the loss alone."""
        trainer: Any = self.trainer

        def compute_loss(
            compute: Callable[..., Any],
            model: nn.Module,
            inputs: Any,
            return_outputs: bool = False,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            if return_outputs or trainer.compute_loss_func or trainer.label_smoother:
                return compute(model, inputs, return_outputs, *args, **kwargs)
            with _unconverted(model) as is_spared:
                loss = compute(model, inputs, return_outputs, *args, **kwargs)
            return loss.float() if is_spared and loss.itemsize == 2 else loss

        if full_name(trainer.compute_loss) == "transformers.trainer.Trainer.compute_loss":
            Patch(trainer, "compute_loss", compute_loss)

    def let_go(self) -> None:
        for name in list(attributes := vars(self.trainer)):
            while isinstance(method := attributes.get(name), Patch):
                method.remove()


@contextlib.contextmanager
def _unconverted(wrapper: nn.Module) -> Iterator[bool]:
    """Leaves the outputs of a model's next call in their dtype, unless other code may see them."""
    model = wrapper.module if type(wrapper) is DistributedDataParallel else wrapper
    inner = huggingface.unconverted_forward(model)
    if inner is None or _is_watched(wrapper) or _is_watched(model):
        yield False
        return

    def once(_: object, *args: Any, **kwargs: Any) -> Any:
        patch.remove()  # the model may call itself
        return inner(*args, **kwargs)

    patch = Patch(model, "forward", once)
    try:
        yield True
    finally:
        patch.remove()


def _is_watched(module: nn.Module) -> bool:
    """Whether other code than its `forward`, and our own hooks, may run in its call."""
    owners = (full_name(type(hook)).partition(".")[0] for hook in pytorch.call_hooks(module))
    is_wrapped = type(module).__call__ is not nn.Module.__call__
    is_compiled = vars(module).get(pytorch.COMPILED_CALL) is not None
    return is_wrapped or is_compiled or any(owner != "lightning_sp24" for owner in owners)
