"""Distilling a pruned model from the dense one, in a plain session under "keep"."""

import importlib.util
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam
from tqdm import tqdm

from lightning_sp24.conversion.head import align_heads
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning.isolation import deep_map
from lightning_sp24.pruning.oneshot import whole_model
from lightning_sp24.pruning.oneshot.batches import Batch, Output
from lightning_sp24.recovery import replicas
from lightning_sp24.recovery.checkpoints import Checkpoints
from lightning_sp24.recovery.feed import Feed
from lightning_sp24.training import learning_rate
from lightning_sp24.training.schedule import Phase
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
        align_heads(student)
        align_heads(self._teacher)
        named = student.named_parameters()
        self._trained = {name: weight for name, weight in named if weight.requires_grad}
        # bf16 blurs the targets: it rounds GPT-2's logits, at about -100, to halves.
        self._dtype, self._is_gpu = torch.float16, device.type == "cuda"
        self._dense = self._score(self._teacher)
        if not ranks.first(bool(self._dense.isfinite().all())):
            self._dtype = torch.bfloat16
            self._dense = self._score(self._teacher)
        is_fp16 = self._is_gpu and self._dtype == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=is_fp16)

    def run(
        self, batches: Sequence[Batch], tokens: int, checkpoints: Checkpoints
    ) -> tuple[dict[str, Tensor], int]:
        """Gives the trained weights, whole and in CPU memory, and the tokens that they took."""
        optimizer, state = self._optimizer()
        checkpoints.save_if_due(state, drawn := checkpoints.load(state), is_last=False)
        feed = Feed(self._student, batches, tokens, self._ranks)
        dense = [*map(self._model.get_parameter, self._pruned)]
        width = max(min(weight.shape[-2:]) for weight in dense)
        peak = learning_rate.to_recover(dense, feed.tokens(feed.per_step), width)
        warm_up = min(_WARM_UP_STEPS * feed.per_step, feed.examples / 10)
        compiles = feed.rows is not None and tokens >= _TOKENS_TO_COMPILE
        layers = [name.removesuffix(".weight") for name in self._pruned]
        options: Any = {"recipe": "keep", "layers": layers, "distill": self._teacher}
        if not self._is_gpu:  # which would only emulate the sparse backward GEMMs, slowly
            options["schedule"] = [Phase(0, "dense", mask_interval=None)]
        session = Sparse24Session(self._student, optimizer, **options)
        resumed = ", from a checkpoint" if drawn else ""
        print(
            f"lightning_sp24: recovering on {tokens:,} tokens, of {feed.distinct_tokens:,} "
            f"distinct ones, at a learning rate of {peak:.1e}{resumed}"
        )
        shown: Any = {"unit": "token", "unit_scale": True, "disable": self._ranks.index > 0}
        bar = tqdm(None, "recovering", tokens, initial=min(feed.tokens(drawn), tokens), **shown)
        with bar, redirect_stdout(None), session, torch.enable_grad():
            while drawn < feed.examples:
                rise, fall = (drawn + feed.per_step) / warm_up, 1 - drawn / feed.examples
                optimizer.param_groups[0]["lr"] = peak * min(rise, 1) * fall
                self._step(session, optimizer, feed.step(drawn))
                if session.step == 1:  # which has settled the blocks' GEMMs, and their memory
                    feed.fill_memory()
                    if compiles:
                        self._compile()
                before, drawn = drawn, drawn + feed.per_step
                bar.update(min(feed.tokens(drawn), tokens) - bar.n)
                if _SCORINGS * drawn // feed.examples > _SCORINGS * before // feed.examples:
                    bar.set_postfix_str(self._describe())
                checkpoints.save_if_due(state, drawn, is_last=drawn >= feed.examples)
        return {name: self._gathered(name) for name in self._trained}, feed.tokens(drawn)

    def _step(self, session: Sparse24Session, optimizer: Adam, batches: Sequence[Batch]) -> None:
        for batch in batches:
            output = self._call(self._student, batch)
            # If the model has needed its labels, the session has added its term to that loss.
            loss = output.get("loss") if isinstance(output, Mapping) else None
            loss = session.divergence() if loss is None else loss
            self._scaler.scale(loss / len(batches)).backward()
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()

    def _compile(self) -> None:
        if self._is_gpu and importlib.util.find_spec("triton"):
            for network in (self._student, self._teacher):
                for block in replicas.repeated_blocks(network):
                    block.compile(dynamic=False)

    def _optimizer(self) -> tuple[Adam, dict[str, Any]]:
        """The optimizer, and the tensors that it updates, by name, for a checkpoint to fill."""
        optimizer = Adam(self._trained.values(), betas=(0.9, 0.95), fused=True)
        state = {}
        for name, weight in self._trained.items():
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = moments | {"step": torch.zeros((), device=self._device)}
            state[name] = optimizer.state[weight] | {"weight": weight.detach()}
        return optimizer, state

    def _call(self, network: nn.Module, batch: Batch) -> object:
        def placed(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else None
            return tensor.to(self._device, dtype, non_blocking=self._is_gpu, copy=True)

        args, kwargs = deep_map(placed, batch)
        with torch.autocast(self._device.type, self._dtype, enabled=self._is_gpu):
            return network(*args, **kwargs)

    def _score(self, network: nn.Module) -> Tensor:
        def call(batch: Batch) -> Output:
            return Output.of(self._call(network, batch), batch)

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

    def _gathered(self, name: str) -> Tensor:
        weight: Any = self._trained[name].detach()
        whole = weight.full_tensor() if is_dtensor(weight) else weight
        return whole.to("cpu", self._model.get_parameter(name).dtype)
