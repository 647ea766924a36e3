"""The benchmark models: real architectures with random weights, and one batch for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

Batch = dict[str, Tensor]


class Workload(NamedTuple):
    model_class: Callable[[Any], nn.Module]
    config: Any
    batch: Callable[[], Batch]

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.model_class(self.config).train()


def _text(sequences: int, length: int, classify: bool = False) -> Callable[[], Batch]:
    def batch() -> Batch:
        tokens = torch.randint(30000, (sequences, length), device="cuda")
        return {"input_ids": tokens, "labels": tokens[:, 0] % 2 if classify else tokens}

    return batch


def _images() -> Batch:
    return {
        "pixel_values": torch.randn(128, 3, 224, 224, device="cuda"),
        "labels": torch.randint(1000, (128,), device="cuda"),
    }


def _sizes(width: int, mlp: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **others,
    }


def _llama(width: int, mlp: int, layers: int) -> Workload:
    sizes = _sizes(width, mlp, layers, 32, num_key_value_heads=8, vocab_size=32000, use_cache=False)
    config = transformers.LlamaConfig(**sizes)
    return Workload(transformers.LlamaForCausalLM, config, _text(8, 2048))


MODELS = {
    "ViT-L/16": Workload(
        transformers.ViTForImageClassification,
        transformers.ViTConfig(**_sizes(1024, 4096, 24, 16, num_labels=1000)),
        _images,
    ),
    "BERT-large": Workload(
        transformers.BertForMaskedLM,
        transformers.BertConfig(**_sizes(1024, 4096, 24, 16)),
        _text(32, 512),
    ),
    "Llama-1B": _llama(2048, 8192, 16),
    "Llama-8B-wide": _llama(4096, 14336, 8),
}
HOST_BOUND = {
    "all-MiniLM-L6-v2": Workload(
        transformers.BertForSequenceClassification,
        transformers.BertConfig(**_sizes(384, 1536, 6, 12)),
        _text(32, 64, classify=True),
    )
}


def blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
