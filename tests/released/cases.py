"""What each release has frozen, and the models that it was frozen from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn

from lightning_sp24 import Phase
from tests import oracle
from tests.released import runs

FOLDER = Path(__file__).resolve().parent
NEWEST = "a07f2ff"

SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4, "use_cache": False}
SIZES |= {"tie_word_embeddings": True, "attn_implementation": "eager"}
ROUTING = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 8}
ROUTING |= {"experts_implementation": "eager"}


def assert_close(actual, expected):
    """Another CPU or another torch may round differently."""
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def language_model(family, **sizes):
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    model = runs.filled(transformers.AutoModelForCausalLM.from_config(config))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 1
    return model.train()


llama = partial(language_model, "llama")
two_blocks = partial(llama, num_hidden_layers=2)
mixtral = partial(language_model, "mixtral", **ROUTING)
gpt_oss = partial(language_model, "gpt_oss", **ROUTING)  # its stacks are [experts, in, out]
# Experts are packed only if their sides are multiples of 64.
wide_mixtral = partial(mixtral, hidden_size=64, intermediate_size=64, num_local_experts=2)


def mlp_matrices(model):
    """Views of the weights of the MLPs and the experts, each as [out, in]."""
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if weight.dim() == 3:
            yield from weight.mT if model.config.model_type == "gpt_oss" else weight
        elif name == "mlp.2.weight":  # a Conv1D
            yield weight.t()
        elif name == "mlp.0.weight" or ("mlp." in name and name.endswith("_proj.weight")):
            yield weight


def trained(build=runs.Model):
    """The rows of its weights are correlated, as training leaves them."""
    for matrix in mlp_matrices(model := build()):
        rows, columns = matrix.shape
        matrix.mul_(0.25).add_(runs.values(rows, 1, offset=3) * runs.values(columns, offset=7) / 2)
    return model


def pruned(build=runs.Model):
    for matrix in mlp_matrices(model := build()):
        matrix *= oracle.optimal_mask(matrix)
    return model


class Case(NamedTuple):
    options: dict
    saved_after: int = 10
    build: Callable[[], nn.Module] = runs.Model
    trainers: tuple[str, ...] = ("lightning", "huggingface")


LIGHTNING, HUGGINGFACE, ALL = ("lightning",), ("huggingface",), tuple(runs.TRAINERS)
MOVING = [Phase(2, mask_interval=3, masked_decay=0.05), Phase(14, "sparse", mask_interval=None)]
SPARSE, SPEEDUP, PRUNE = ({"recipe": name} for name in ("sparse", "speedup", "prune"))
LATE_PRUNE = PRUNE | {"schedule": [Phase(8, "dense")]}
RECIPES = {
    "sparse": Case(SPARSE),
    "prune": Case(PRUNE),
    "keep": Case({"recipe": "keep"}, build=pruned),
    "calibrating": Case(LATE_PRUNE, 6),
}
CHECKPOINTS = {
    "cbd1d59": {  # format 1. A schedule spells out the phases that its recipes had.
        "sparse": Case({"schedule": [Phase(0)]}),
        "speedup": Case({"schedule": [Phase(0), Phase(0.8, enabled=False)]}),
        "keep": RECIPES["keep"],
    },
    "a4a5908": RECIPES | {"speedup": Case(SPEEDUP)},  # format 2
    "6c134ae": {  # format 3
        **RECIPES,
        "speedup": Case(SPEEDUP),
        "mvue": Case({"schedule": MOVING, "weight_grad": "mvue", "fp8": True}),
    },
    # "speedup" got other phases with format 6, and other layers with format 7.
    "d7c5ccb": {"speedup": Case(SPEEDUP, 6, two_blocks, LIGHTNING)},  # format 4
    "03346d7": {"speedup": Case(SPEEDUP, 6, two_blocks, HUGGINGFACE)},  # format 5
    "a368f34": {"speedup": Case(SPEEDUP, 6, two_blocks, LIGHTNING)},  # format 6
    "a07f2ff": {  # format 7
        **{name: case._replace(trainers=ALL) for name, case in RECIPES.items()},
        "sparse_fp8": Case(SPARSE | {"fp8": "all"}, trainers=ALL),
        "default_new": Case({}, trainers=ALL),
        "default_new_dense_start": Case({}, 2, trainers=LIGHTNING),
        "default_trained": Case({}, 10, trained, ALL),
        "default_trained_calibrating": Case({}, 2, trained, HUGGINGFACE),
        "speedup": Case(SPEEDUP, 6, two_blocks, ALL),
        "speedup_dense_start": Case(SPEEDUP, 1, two_blocks, LIGHTNING),
        "speedup_unmasked": Case(SPEEDUP, 14, two_blocks, HUGGINGFACE),
        "speedup_trained": Case(SPEEDUP, 10, partial(trained, two_blocks), ALL),
        "teacher": Case(PRUNE | {"distill": True}, 10, llama, ALL),
        "experts": Case(SPARSE, 10, mixtral, ALL),
        "experts_transposed": Case(SPARSE, 10, gpt_oss, LIGHTNING),
        "experts_calibrating": Case(LATE_PRUNE, 6, mixtral, LIGHTNING),
    },
}

TENSORS = "cbd1d59", "a4a5908", "6c134ae", "a07f2ff"

PACKED_FILES = {
    "03346d7": {"conv1d": runs.Model, "llama": llama},  # version 1
    "a07f2ff": {"mixtral": wide_mixtral, "gpt_oss": gpt_oss},  # version 2
}

_LAYERS = "converted", "converted_fp8", "converted_activation", "switched_off"
_IN_A_RUN = "calibrating", "mid_run", "calibrating_hooked"
PICKLED_MODELS = {
    "6c134ae": (*_LAYERS, *_IN_A_RUN),
    "a07f2ff": (
        *(*_LAYERS, "dense_fp8", "fused", "converted_experts", "adapter", "torchao"),
        *(*_IN_A_RUN, "mid_sparse", "mid_speedup", "mid_teacher", "mid_experts"),
    ),
}
