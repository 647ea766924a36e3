"""The fine-tuning jobs: published shapes with random weights, and their batches."""

import copy
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from benchmarks.models import Batch, sizes


def _shape(family: str, *layout: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    named = {"num_key_value_heads": kv_heads, "vocab_size": vocabulary, "model_type": family}
    return sizes(*layout) | named


_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "Llama-3.2-1B": _shape("llama", 2048, 8192, 16, 32, kv_heads=8, vocabulary=128256) | _TIED,
    "Qwen2.5-7B": _shape("qwen2", 3584, 18944, 28, 28, kv_heads=4, vocabulary=152064),
    "Qwen3-1.7B": _shape("qwen3", 2048, 6144, 28, 16, kv_heads=8, vocabulary=151936) | _TIED,
    "Mistral-7B": _shape("mistral", 4096, 14336, 32, 32, kv_heads=8, vocabulary=32768),
    "Gemma-2-2B": _shape("gemma2", 2304, 9216, 26, 8, kv_heads=4, vocabulary=256000),
    "Phi-3-mini": _shape("phi3", 3072, 8192, 32, 32, kv_heads=32, vocabulary=32064),
    "OLMo-2-1B": _shape("olmo2", 2048, 8192, 16, 16, kv_heads=16, vocabulary=100352),
}
_DRAWN_BATCHES = 256


class Model(NamedTuple):
    """A causal language model, whose layers and vocabulary are its shape's unless given."""

    shape: str
    """A name in `SHAPES`, or the path of a config.json."""
    rank: int = 0
    """Of LoRA on all linear layers of a bf16 base. With 0, all weights are trained, in fp32."""
    layers: int | None = None
    vocabulary: int | None = None

    def config(self) -> Any:
        entries = dict(SHAPES.get(self.shape) or json.loads(Path(self.shape).read_text()))
        entries |= {"use_cache": False, "pad_token_id": None}
        if self.layers:
            entries["num_hidden_layers"] = self.layers
            entries.pop("layer_types", None)
        if self.vocabulary:
            entries["vocab_size"] = self.vocabulary
        return transformers.AutoConfig.for_model(**entries)

    def instance(self, device: str) -> nn.Module:
        """Returns new modules, for a contender to change, around weights that are made once."""
        template = _build(self, device)
        shared = {
            id(weight): nn.Parameter(weight.data, weight.requires_grad)
            for weight in template.parameters()
        }
        return copy.deepcopy(template, shared)


@functools.lru_cache(maxsize=1)
def _build(spec: Model, device: str) -> nn.Module:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if spec.rank else torch.float32
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(spec.config(), dtype=dtype)
        if spec.rank:
            import peft

            lora = peft.LoraConfig(
                task_type="CAUSAL_LM",
                r=spec.rank,
                lora_alpha=2 * spec.rank,
                target_modules="all-linear",
            )
            model = peft.get_peft_model(model, lora)
    # Norms that have moved mark a model as trained, and a GEMM of zeros runs unduly fast.
    for name, weight in model.named_parameters():
        if "norm" in name or "lora_B" in name:
            weight.data.add_(torch.randn_like(weight), alpha=0.01)
    return model


class Job(NamedTuple):
    """A model and the shape of its batches."""

    model: Model
    rows: int
    is_padded: bool = False
    length: int = 1024
    """The tokens of a packed row. A padded row has at least half as many, and fewer than all."""

    def __str__(self) -> str:
        config, rank = self.model.config(), self.model.rank
        method = f"LoRA of rank {rank}" if rank else "SFT"
        tokens = f"{self.length // 2} to {self.length - 1}" if self.is_padded else self.length
        return (
            f"{method}, {self.model.shape}, {config.num_hidden_layers} layers, vocabulary "
            f"{config.vocab_size}, {self.rows} rows of {tokens} tokens"
        )

    def batches(self, quantiles: list[float]) -> list[Batch]:
        """Returns a seeded batch at each quantile of the length that random rows are padded to."""
        generator = torch.Generator().manual_seed(0)
        draw = functools.partial(torch.randint, generator=generator)
        drawn = draw(self.length // 2, self.length, (_DRAWN_BATCHES, self.rows))
        by_longest = drawn[drawn.amax(1).argsort(stable=True)]
        tokens = draw(self.model.config().vocab_size, (self.rows, self.length))
        if not self.is_padded:
            return [{"input_ids": tokens, "labels": tokens} for _ in quantiles]
        return [_pad(tokens, by_longest[round(at * (_DRAWN_BATCHES - 1))]) for at in quantiles]


def _pad(tokens: Tensor, lengths: Tensor) -> Batch:
    is_text = torch.arange(int(lengths.max())) < lengths[:, None]
    tokens = tokens[:, : is_text.shape[1]]
    return {
        "input_ids": tokens.where(is_text, 0),
        "attention_mask": is_text.long(),
        "labels": tokens.where(is_text, -100),
    }


_SFT, _LORA = Job(Model("Llama-3.2-1B"), rows=8), Job(Model("Qwen2.5-7B", rank=16), rows=4)
JOBS = {
    "sft-packed": _SFT,
    "sft-padded": _SFT._replace(is_padded=True),
    "lora-packed": _LORA,
    "lora-padded": _LORA._replace(is_padded=True),
}
