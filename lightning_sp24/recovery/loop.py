"""Distilling a pruned model from the dense one, in a plain session under "keep"."""

import importlib.util
import io
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning.isolation import deep_map, plain_torch
from lightning_sp24.pruning.oneshot import whole_model
from lightning_sp24.pruning.oneshot.batches import Batch, Output
from lightning_sp24.recovery import replicas
from lightning_sp24.recovery.checkpoints import Checkpoints
from lightning_sp24.recovery.feed import Feed
from lightning_sp24.training import learning_rate
from lightning_sp24.training.session import Sparse24Session

_WARM_UP_STEPS, _SCORINGS = 20, 8
_TOKENS_TO_COMPILE = 10_000_000


class Recovery:
    """Trains the pruned weights, and all biases and norms. Other matrices stay as they are."""

    def __init__(
        self,
        model: nn.Module,
        student: nn.Module,
        pruned: Collection[str],
        held_out: Sequence[Batch],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self._model, self._student, self._pruned = model, student, pruned
        self._held_out, self._ranks, self._device = held_out, ranks, device
        for name, weight in student.named_parameters():
            weight.requires_grad_(
                name in pruned or (weight.dim() == 1 and weight.is_floating_point())
            )
        self._teacher = replicas.replica(model, is_shared=True)
        replicas.place(student, torch.float32, ranks, device)
        replicas.place(
            self._teacher, torch.float32 if device.type == "cpu" else None, ranks, device
        )
        named = student.named_parameters()
        self._trained = {name: weight for name, weight in named if weight.requires_grad}
        # bf16 blurs the targets: it rounds GPT-2's logits, at about -100, to halves.
        self._dtype = torch.float16
        self._dense = self._score(self._teacher)
        if not ranks.first(bool(self._dense.isfinite().all())):
            self._dtype = torch.bfloat16
            self._dense = self._score(self._teacher)

    def run(
        self, batches: Sequence[Batch], tokens: int, checkpoints: Checkpoints
    ) -> tuple[dict[str, Tensor], int]:
        """Gives the trained weights, whole and in CPU memory, and the tokens that they took."""
        student, device = self._student, self._device
        optimizer, state = self._optimizer()
        drawn = checkpoints.load(state)
        checkpoints.save_if_due(state, drawn, is_last=False)
        feed = Feed(student, batches, tokens, self._ranks)
        dense = map(self._model.get_parameter, self._pruned)
        peak = learning_rate.to_recover(dense, round(feed.per_step * feed.example_tokens))
        warm_up = min(_WARM_UP_STEPS * feed.per_step, feed.examples / 10)
        can_compile = device.type == "cuda" and importlib.util.find_spec("triton")
        if can_compile and feed.rows is not None and tokens >= _TOKENS_TO_COMPILE:
            for block in replicas.repeated_blocks(student) + replicas.repeated_blocks(
                self._teacher
            ):
                block.compile(dynamic=False)
        is_fp16 = device.type == "cuda" and self._dtype == torch.float16
        scaler = torch.amp.GradScaler(device.type, enabled=is_fp16)
        layers = [name.removesuffix(".weight") for name in self._pruned]
        session = Sparse24Session(
            student, optimizer, recipe="keep", layers=layers, distill=self._teacher
        )
        print(
            f"lightning_sp24: recovering on {tokens:,} tokens, of {feed.distinct_tokens:,} "
            f"distinct ones, at a learning rate of {peak:.1e}"
            + ", from a checkpoint"
            * bool(drawn),
            flush=True,
        )
        bar = tqdm(
            desc="recovering",
            total=feed.examples,
            initial=drawn,
            disable=self._ranks.index > 0,
            unit="token",
            unit_scale=feed.example_tokens,
        )
        with ExitStack() as stack, redirect_stdout(io.StringIO()), torch.enable_grad():
            stack.enter_context(bar), stack.enter_context(session)
            while drawn < feed.examples:
                rise, fall = (drawn + feed.per_step) / warm_up, 1 - drawn / feed.examples
                optimizer.param_groups[0]["lr"] = peak * min(rise, 1) * fall
                for batch in (micro_batches := feed.step(drawn)):
                    loss = _own_loss(self._call(student, batch))
                    with self._autocast():
                        loss = session.divergence() if loss is None else loss
                    scaler.scale(loss / len(micro_batches)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                before, drawn = drawn, drawn + feed.per_step
                bar.update(min(drawn, feed.examples) - before)
                if _SCORINGS * drawn // feed.examples > _SCORINGS * before // feed.examples:
                    bar.set_postfix_str(self._describe())
                checkpoints.save_if_due(state, drawn, is_last=drawn >= feed.examples)
        return self._gathered(), round(drawn * feed.example_tokens)

    def _optimizer(self) -> tuple[torch.optim.Optimizer, dict[str, Any]]:
        """The optimizer, and the tensors that it updates, by name, for a checkpoint to fill."""
        optimizer = torch.optim.Adam(self._trained.values(), betas=(0.9, 0.95), fused=True)
        state = {}
        for name, weight in self._trained.items():
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = moments | {"step": torch.zeros((), device=self._device)}
            state[name] = optimizer.state[weight] | {"weight": weight.detach()}
        return optimizer, state

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._device.type == "cuda")

    def _call(self, network: nn.Module, batch: Batch) -> object:
        def placed(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else None
            return tensor.to(self._device, dtype, copy=True)

        args, kwargs = deep_map(placed, batch)
        with self._autocast():
            return network(*args, **kwargs)

    def _score(self, network: nn.Module) -> Tensor:
        def call(batch: Batch) -> Output:
            return Output.of(self._call(network, batch), batch)

        with plain_torch(self._device):
            return whole_model.score(network, call, self._held_out, self._device)

    def _describe(self) -> str:
        """The held-out score so far. It raises once the student is past saving."""
        score = self._score(self._student)
        value = whole_model.change(self._dense, score) if score.dim() else float(score)
        if not math.isfinite(value):
            raise ValueError(
                "Recovery has diverged, so the model is left as it was. Prune without it, and "
                "train with recipe='keep' and `distill` at a learning rate of your own."
            )
        if score.dim():
            return f"held-out output changed by {value:.1%}"
        return f"held-out loss {value:.3f}, dense {self._dense:.3f}"

    def _gathered(self) -> dict[str, Tensor]:
        weights: Mapping[str, Any] = self._trained
        with torch.no_grad():
            return {
                name: (weight.full_tensor() if is_dtensor(weight) else weight.detach()).to(
                    "cpu", self._model.get_parameter(name).dtype
                )
                for name, weight in weights.items()
            }


def _own_loss(output: object) -> Tensor | None:
    """The loss of a model that has needed its labels. The session has added the teacher's term."""
    return output.get("loss") if isinstance(output, Mapping) else None
