"""Stacked experts over transformers' `grouped_mm` path, with bf16 weights: one grouped GEMM, one
block, and whole steps. Our block with dense GEMMs shows which part of the gain is sparsity's.
"""

import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks import trainers
from benchmarks.models import Workload, text
from benchmarks.table import Table
from lightning_sp24 import convert, ops, pack_for_inference, restore
from lightning_sp24.backends.base import FP8_FORWARD, Operand
from lightning_sp24.backends.grouped import GROUPED, row_multiple
from lightning_sp24.conversion.convert import sparse_layers
from lightning_sp24.core.gemms import Gemm, Gemms
from lightning_sp24.core.routing import sort_choices
from lightning_sp24.rules import Rule
from lightning_sp24.timing import device_times

BF16 = torch.bfloat16
SEQUENCES, LENGTH = 8, 2048
SERVED_TOKENS = (1, 64, 1024, 16384)
FASTEST: dict[str, Any] = {"fp8": True, "weight_grad": "mvue"}


class Mixture(NamedTuple):
    family: str
    experts: int
    width: int
    inner: int
    active: int
    layers: int
    is_skewed: bool = False
    """Then an expert's popularity is one over its rank."""

    def __str__(self) -> str:
        routing = "skewed" if self.is_skewed else "even"
        return f"{self.experts} x {self.width} x {self.inner}, {routing}"

    def config(self) -> Any:
        sizes = {"hidden_size": self.width, "num_hidden_layers": self.layers, "vocab_size": 32000}
        sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), self.inner)
        sizes |= {"num_local_experts": self.experts, "num_experts_per_tok": self.active}
        return transformers.AutoConfig.for_model(
            self.family, **sizes, head_dim=128, use_cache=False
        )

    def choices(self, tokens: int) -> Tensor:
        ranks = torch.arange(1, self.experts + 1, device="cuda")
        popularity = ranks.float().pow(-self.is_skewed).expand(tokens, -1)
        return popularity.multinomial(self.active, generator=torch.Generator("cuda").manual_seed(0))

    def model(self, config: Any) -> Any:
        """The routers run and learn, but `choices` says where the tokens go."""
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=BF16, experts_implementation="grouped_mm"
        )
        choices = self.choices(SEQUENCES * LENGTH)
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, args: (args[0], choices[: len(args[0])], args[2])
            )
        return model

    def block(self) -> nn.Module:
        with torch.device("cuda"):
            return self.model(self._replace(layers=1).config()).model.layers[0].mlp.experts

    def arguments(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        scores = _noise(tokens, self.active).softmax(1)
        return _noise(tokens, self.width), self.choices(tokens), scores


SHAPES = [Mixture("qwen3_moe", 128, 2048, 768, 8, 3), Mixture("mixtral", 8, 4096, 14336, 2, 2)]
MIXTURES = [shape._replace(is_skewed=skewed) for shape in SHAPES for skewed in (False, True)]


def _with_dense_gemms(model: nn.Module, fp8: bool) -> None:
    convert(model)
    gemm = Gemm(fp8=fp8)
    for layer in sparse_layers(model).values():
        layer.sp24.gemms = Gemms(gemm, gemm, gemm)


SETTINGS: dict[str, Callable[[nn.Module], object]] = {
    "theirs": lambda model: None,
    "default": convert,
    "fastest": functools.partial(convert, **FASTEST),
    "dense bf16": functools.partial(_with_dense_gemms, fp8=False),
    "dense FP8": functools.partial(_with_dense_gemms, fp8=True),
}


def run() -> Iterator[Table]:
    yield gemms()
    yield from blocks()
    yield serving()
    yield from steps()


def gemms(mixtures: list[Mixture] = MIXTURES) -> Table:
    table = Table("One grouped forward GEMM, over torch's in bf16")
    for mixture in mixtures:
        for name, shape in (
            ("up", (2 * mixture.inner, mixture.width)),
            ("down", (mixture.width, mixture.inner)),
        ):
            times = device_times(_gemm_contenders(mixture, shape))
            table.rows[f"{mixture}, {name}"] = _over_theirs(times)
    table.add_geometric_mean()
    return table


def _gemm_contenders(mixture: Mixture, shape: tuple[int, int]) -> dict[str, Callable[[], object]]:
    choices, stack = mixture.choices(SEQUENCES * LENGTH), _noise(mixture.experts, *shape)
    routing = sort_choices(choices, mixture.experts, row_multiple(stack.device))
    rows, matrix = _noise(len(routing.choices), shape[1]), stack.flatten(0, 1)
    unpadded = rows[: choices.numel()], stack.mT
    ends = sort_choices(choices, mixture.experts, 1).ends

    def ours(dtype: torch.dtype, is_sparse: bool) -> Callable[[], object]:
        scale = torch.ones((), device="cuda") if dtype.itemsize == 1 else None
        weight = Operand(matrix.to(dtype), scale)
        if is_sparse:
            storage: Any = ops.sparsify(matrix, dtype, Rule.OPTIMAL, "native").rows
            weight = Operand(storage, scale, len(matrix), dtype)
        call = Operand(rows.to(dtype), scale), weight, routing.ends, shape, BF16
        return functools.partial(GROUPED["native"].by_stack, *call)

    return {
        "theirs": functools.partial(F.grouped_mm, *unpadded, offs=ends),
        "2:4 bf16": ours(BF16, True),
        "2:4 FP8": ours(FP8_FORWARD, True),
        "dense bf16": ours(BF16, False),
        "dense FP8": ours(FP8_FORWARD, False),
    }


def block_contenders(mixture: Mixture) -> dict[str, Callable[[], object]]:
    dense, (x, choices, scores) = mixture.block(), mixture.arguments(SEQUENCES * LENGTH)
    leaves = x.requires_grad_(), scores.requires_grad_(), *dense.parameters()
    upstream = _noise(*x.shape)

    def call(block: nn.Module) -> object:
        return torch.autograd.grad(block(x, choices, scores), leaves, upstream)

    contenders: dict[str, Callable[[], object]] = {}
    for name, apply in SETTINGS.items():
        apply(block := copy.deepcopy(dense, {id(weight): weight for weight in dense.parameters()}))
        contenders[name] = functools.partial(call, block)
    return contenders


def blocks(mixtures: list[Mixture] = MIXTURES) -> Iterator[Table]:
    speed = Table("An experts block, forward and backward, packing included, over transformers'")
    memory = Table("Its peak memory beside the weights, % of transformers'")
    for mixture in mixtures:
        contenders = block_contenders(mixture)
        peaks = {name: _peak_bytes(call) for name, call in contenders.items()}
        memory.rows[str(mixture)] = _share_of_theirs(peaks)
        speed.rows[str(mixture)] = _over_theirs(device_times(contenders))
    speed.add_geometric_mean()
    yield from (speed, memory)


@torch.no_grad()
def serving() -> Table:
    table = Table("A packed experts block over the faster of transformers' two paths, by tokens")
    for mixture in SHAPES:
        convert(packed := copy.deepcopy(dense := mixture.block()), pattern="rowwise")
        restore(packed)
        pack_for_inference(in_fp8 := copy.deepcopy(packed), fp8=True)
        pack_for_inference(packed)
        shared = {id(weight): weight for weight in dense.parameters()}
        batched: Any = copy.deepcopy(dense, shared)
        batched.config._experts_implementation = "batched_mm"
        for tokens in SERVED_TOKENS:
            # That path copies an expert for each choice.
            modules = [packed, in_fp8, dense] + [batched] * (tokens == 1)
            arguments = mixture.arguments(tokens)
            calls = dict(enumerate(functools.partial(module, *arguments) for module in modules))
            times = list(device_times(calls, 0.1).values())
            for name, ours in zip(("bf16", "FP8"), times, strict=False):
                row = table.rows.setdefault(f"{mixture}, {name}", {})
                row[f"{tokens} x"] = min(times[2:]) / ours
    return table


def steps(mixtures: list[Mixture] = MIXTURES, trainer: str = "Lightning") -> Iterator[Table]:
    speed = Table(f"Eager step of a mixture through {trainer}: the callback over none")
    memory, busy = Table("Its peak memory, % of transformers'"), Table("Its GPU-busy ms")
    through = trainers.TRAINERS[trainer]

    def measure(mixture: Mixture, setting: str, watch: trainers.Stopwatch) -> float:
        def build(config: Any) -> nn.Module:
            model = mixture.model(config)
            if setting not in trainers.SETTINGS:
                SETTINGS[setting](model)
            return model

        workload = Workload(build, mixture.config(), text(SEQUENCES, LENGTH))
        callbacks = through.callbacks(setting) if setting in trainers.SETTINGS else []
        return through.measure(workload, callbacks, watch)

    for mixture in mixtures:
        seconds, peaks = {}, {}
        for setting in SETTINGS:
            seconds[setting] = measure(mixture, setting, trainers.Stopwatch(4))
            peaks[setting] = torch.cuda.max_memory_allocated()
        speed.rows[str(mixture)] = _over_theirs(seconds)
        memory.rows[str(mixture)] = _share_of_theirs(peaks)
    yield from (speed, memory)
    # Last, as a process that has used the profiler stays slower at launching kernels.
    for mixture in mixtures:
        busy.rows[str(mixture)] = {
            setting: 1e3 * measure(mixture, setting, trainers.BusyWatch(1))
            for setting in ("theirs", "default", "fastest")
        }
    yield busy


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16)


def _over_theirs(seconds: dict[str, float]) -> dict[str, float]:
    theirs = seconds.pop("theirs")
    speedups = {f"{name} x": theirs / own for name, own in seconds.items()}
    return {"theirs ms": 1e3 * theirs} | speedups


def _share_of_theirs(peaks: dict[str, int]) -> dict[str, float]:
    theirs = peaks.pop("theirs")
    shares = {name: 100 * peak / theirs for name, peak in peaks.items()}
    return {"theirs GiB": theirs / 2**30} | shares


def _peak_bytes(call: Callable[[], object]) -> int:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
