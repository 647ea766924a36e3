"""Tiny mixtures of experts from transformers."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn

from tests import oracle

# The experts' last layers are square, so proportions alone would not tell them.
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8)
GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {"moe_intermediate_size": 24, "v_head_dim": 8, **LATENT, **GROUPS},
    "olmoe": {"num_experts": 4, "intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size": 24},
}
TRANSPOSED = ("gpt_oss", "llama4_text")
families = pytest.mark.parametrize("family", FAMILIES)


def mixture(family="mixtral", **overrides):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("_bias") or (".mlp.gate." in name and not parameter.any()):
            nn.init.normal_(parameter, std=0.2)
    return model.eval()


def wide_mixture(family, **overrides):
    """With sides that our kernels take. 192 is no whole number of FP8 stages."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.05}
    sizes |= dict.fromkeys(FAMILIES[family].keys() & {"moe_intermediate_size"}, 192)
    return mixture(family, **sizes | overrides)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(experts, indices, dtype=torch.float32, rounded_to=None):
    """The output, and the gradients of the input, the router's scores and the parameters."""
    generator, (first, *_) = torch.Generator().manual_seed(0), experts.parameters()
    is_sorted = "Llama4" in type(experts).__name__  # which takes no routing
    width = first.shape[1 if is_sorted or experts.is_transposed else 2]
    x, scores, upstream = (
        torch.randn(len(indices), size, generator=generator).to(rounded_to or dtype)
        for size in (width, indices.shape[1], width)
    )
    x, scores, upstream = (tensor.to(first.device, dtype) for tensor in (x, scores, upstream))
    leaves = x.requires_grad_(), scores.requires_grad_(), *experts.parameters()
    y = experts(x) if is_sorted else experts(x, indices.to(first.device), scores)
    return y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)


def stacks(model):
    """Each as [experts, out, in]."""
    found = {
        name: weight.detach() for name, weight in model.named_parameters() if weight.dim() == 3
    }
    return {
        k: stack.mT if model.config.model_type in TRANSPOSED else stack
        for k, stack in found.items()
    }


def are_24(model):
    return [oracle.rows_are_24(stack.flatten(0, 1)) for stack in stacks(model).values()]


def pruned_by_magnitude(model):
    for matrix in itertools.chain(*stacks(model).values()):
        matrix *= oracle.rowwise_mask(matrix)
    return model


def without_layout(model):
    """Its experts look like those of another library, which do not say how they are stored."""
    model.set_experts_implementation("eager")
    for module in model.modules():
        vars(module).pop("is_transposed", None)
    return model


def sparse_matrices(model):
    """Views of what "auto" selects, each [out, in]: every routed expert's, and the shared ones."""
    named = model.named_parameters()
    shared = [weight.detach() for name, weight in named if "shared_expert" in name]
    return [*itertools.chain(*stacks(model).values()), *shared]


def masked_copy(model, pattern="transposable"):
    """The model's own code on masked weights."""
    reference = copy.deepcopy(model)
    for matrix in sparse_matrices(reference):
        matrix *= oracle.mask_for(matrix, pattern)
    return reference
