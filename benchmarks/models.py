"""The benchmark models: real architectures with random weights, and one batch for each."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutput

Batch = dict[str, Tensor]


class Workload(NamedTuple):
    model_class: Callable[[Any], nn.Module]
    config: Any
    batch: Callable[[], Batch]

    def build(self, device: str = "cuda") -> nn.Module:
        torch.manual_seed(0)
        with torch.device(device):
            return self.model_class(self.config).train()


def text(sequences: int, length: int, classify: bool = False) -> Callable[[], Batch]:
    def batch() -> Batch:
        tokens = torch.randint(30000, (sequences, length), device="cuda")
        return {"input_ids": tokens, "labels": tokens[:, 0] % 2 if classify else tokens}

    return batch


def _images() -> Batch:
    return {
        "pixel_values": torch.randn(128, 3, 224, 224, device="cuda"),
        "labels": torch.randint(1000, (128,), device="cuda"),
    }


def sizes(width: int, mlp: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **others,
    }


def _llama(width: int, mlp: int, layers: int, heads: int = 32, sequences: int = 8) -> Workload:
    shape = sizes(width, mlp, layers, heads, num_key_value_heads=8, vocab_size=32000)
    config = transformers.LlamaConfig(**shape, use_cache=False)
    return Workload(transformers.LlamaForCausalLM, config, text(sequences, 2048))


def _with_squared_relu(llama: Workload) -> Workload:
    """Arcee is Llama with an MLP that is not gated. 1.5 times as wide, it has as many weights."""
    shape = llama.config.to_diff_dict() | {"hidden_act": "relu2"}
    shape["intermediate_size"] = 3 * shape["intermediate_size"] // 2
    del shape["model_type"]
    return Workload(transformers.ArceeForCausalLM, transformers.ArceeConfig(**shape), llama.batch)


def _with_real_vocabulary(llama: Workload) -> Workload:
    """Llama 3's, with the loss compiled, as anyone who minds its fp32 logits would have it."""

    def build(config: Any) -> nn.Module:
        model: Any = llama.model_class(config)
        model.loss_function = torch.compile(model.loss_function)
        return model

    entries = llama.config.to_diff_dict() | {"vocab_size": 128256, "tie_word_embeddings": True}
    return Workload(build, transformers.AutoConfig.for_model(**entries), llama.batch)


def classifier(width: int, mlp: int, layers: int, heads: int, length: int) -> Workload:
    config = transformers.BertConfig(**sizes(width, mlp, layers, heads))
    batch = text(32, length, classify=True)
    return Workload(transformers.BertForSequenceClassification, config, batch)


class _FlowMatching(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.transformer = importlib.import_module("diffusers").SD3Transformer2DModel(**config)

    def forward(self, velocity: Tensor, **inputs: Tensor) -> CausalLMOutput:
        loss: Any = nn.functional.mse_loss(self.transformer(**inputs).sample.float(), velocity)
        return CausalLMOutput(loss)


def _latents(images: int = 4, side: int = 128, words: int = 333) -> Batch:
    """Of 1024 x 1024 images."""
    shapes = {
        "velocity": (images, 16, side, side),
        "hidden_states": (images, 16, side, side),
        "encoder_hidden_states": (images, words, 4096),
        "pooled_projections": (images, 2048),
        "timestep": (images,),
    }
    return {name: torch.randn(shape, device="cuda") for name, shape in shapes.items()}


_SD35_LARGE = {
    "num_attention_heads": 38,
    "caption_projection_dim": 2432,
    "pos_embed_max_size": 192,
    "qk_norm": "rms_norm",
}

MODELS = {
    "ViT-L/16": Workload(
        transformers.ViTForImageClassification,
        transformers.ViTConfig(**sizes(1024, 4096, 24, 16, num_labels=1000)),
        _images,
    ),
    "BERT-large": Workload(
        transformers.BertForMaskedLM,
        transformers.BertConfig(**sizes(1024, 4096, 24, 16)),
        text(32, 512),
    ),
    "Llama-1B": _llama(2048, 8192, 16),
    "Llama-8B-wide": _llama(4096, 14336, 8),
}
MODELS["Arcee-8B-wide"] = _with_squared_relu(MODELS["Llama-8B-wide"])
MODELS["Llama-3.2-1B"] = _with_real_vocabulary(MODELS["Llama-1B"])
if importlib.util.find_spec("diffusers"):
    MODELS["SD3.5-wide"] = Workload(_FlowMatching, _SD35_LARGE | {"num_layers": 8}, _latents)
SMALL_BATCHES = {
    **{f"Llama-1B, {count} x 2048": _llama(2048, 8192, 16, sequences=count) for count in (1, 2, 4)},
    "narrow decoder, 2 x 2048": _llama(1024, 3072, 28, heads=16, sequences=2),
    "BERT-large, 32 x 128": classifier(1024, 4096, 24, 16, length=128),
    "all-MiniLM-L6-v2, 32 x 64": classifier(384, 1536, 6, 12, length=64),
}
"""As fine-tuning runs them, where the CPU can be the limit."""


def blocks(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, _FlowMatching):
        return list(model.transformer.transformer_blocks)
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
