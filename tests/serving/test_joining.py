"""Gate and up as one GEMM, and query, key and value, against the same layers one by one."""

import copy
import io

import peft
import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import pack_for_inference, restore
from lightning_sp24.serving import joining, packed_gemm
from tests import oracle
from tests.serving.test_packed import assert_close, pruned

IDS = torch.arange(3, 15).view(2, 6)
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
SIZES |= {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 1}
SIZES |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
JOINT, APART = [256, 128, 384, 128], [128, 64, 64, 128, 192, 192, 128]

pytestmark = pytest.mark.filterwarnings("ignore:The packed weights take")


def packed(family="Llama", fp8=False, **overrides):
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**SIZES | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):
            nn.init.normal_(parameter, std=0.2)
    pack_for_inference(model := pruned(model, "all"), fp8=fp8)
    return model


@pytest.fixture
def gemms(monkeypatch):
    """Gives the outputs of each packed GEMM that a call of a model runs, and its logits."""
    seen, linear = [], packed_gemm.linear
    monkeypatch.setattr(packed_gemm, "linear", lambda *args: seen.append(args[3]) or linear(*args))

    @torch.no_grad()
    def run(model):
        seen.clear()
        logits = model(IDS.to(model.device), use_cache=False).logits
        return seen[:], logits

    return run


def one_by_one(model):
    """A call with gradients runs the model's own code."""
    return model(IDS.to(model.device), use_cache=False).logits.detach()


@pytest.mark.parametrize("attention", sorted(joining._SELF_ATTENTION))
def test_each_known_attention(attention, gemms):
    model = packed(attention.removesuffix("Attention"))
    outputs, logits = gemms(model)
    assert outputs[:2] == JOINT[:2]
    assert_close(logits, one_by_one(model))


@pytest.mark.parametrize("fp8", [False, True])
def test_they_stay_joint_through_moves_casts_and_loads(fp8, device, gemms):
    model, other = packed("Qwen2", fp8), packed("Qwen2", fp8).to(device).half()
    assert gemms(model.to(device).half())[0] == JOINT
    for assign in (False, True):
        model.load_state_dict(other.state_dict(), assign=assign)
        outputs, logits = gemms(model.to(device))
        assert outputs == JOINT
        assert (logits - one_by_one(other)).norm() < (0.1 if fp8 else 0.01) * logits.norm()
        oracle.assert_same(model.state_dict(), other.state_dict())
    mlp = model.model.layers[0].mlp
    gate, up = (layer.packed.untyped_storage() for layer in (mlp.gate_proj, mlp.up_proj))
    assert (gate.data_ptr(), gate.nbytes()) == (up.data_ptr(), 2 * mlp.up_proj.packed.nbytes)


def test_hooks_and_adapters_see_every_layer(gemms):
    model, seen = packed(), []
    block = model.model.layers[0]
    for layer in (block.self_attn.k_proj, block.mlp.up_proj):
        with layer.register_forward_hook(lambda _, __, y: seen.append(y.shape[-1]) or 2 * y):
            outputs, logits = gemms(model)
            assert len(outputs) > len(JOINT)
            assert_close(logits, one_by_one(model))
    assert seen == [64, 64, 192, 192]
    assert gemms(model)[0] == JOINT
    config = peft.LoraConfig(target_modules=["v_proj", "gate_proj"], init_lora_weights=False)
    outputs, logits = gemms(adapted := peft.get_peft_model(model, config))
    assert outputs == APART
    assert logits.equal(one_by_one(adapted))


def test_unknown_code_and_odd_sizes_run_one_by_one(gemms, monkeypatch):
    assert gemms(packed(intermediate_size=72, head_dim=32))[0] == [64, 32, 32, 128, 72, 72, 128]
    llama = transformers.models.llama.modeling_llama
    for kind in (llama.LlamaAttention, llama.LlamaMLP):
        monkeypatch.setattr(kind, "forward", lambda *args, own=kind.forward, **kw: own(*args, **kw))
    assert gemms(packed())[0] == APART


def test_copies_and_restored_layers_are_on_their_own(gemms):
    _, logits = gemms(model := packed())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    clones = copy.deepcopy(model), torch.load(file, weights_only=False)
    block = model.model.layers[0]
    for layer in (block.self_attn.v_proj, block.mlp.up_proj):
        restore(layer)
        nn.init.zeros_(layer.weight)
    assert gemms(model)[1].equal(one_by_one(model))
    for clone in clones:
        assert_close(gemms(clone)[1], logits)
    restore(model)
    assert not any({"forward", "joint"} & vars(module).keys() for module in model.modules())


def test_a_compiled_graph_has_the_joint_gemms_and_holds_their_weights_in_place():
    torch.compiler.reset()
    model, graphs = packed("Qwen2"), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.no_grad():
        assert_close(compiled(IDS, use_cache=False).logits, model(IDS).logits)
    calls = [node for node in graphs[0].graph.nodes if "unpack_blocks" in str(node.target)]
    assert [call.args[2] for call in calls] == JOINT
    for call in calls:  # which tells CUDA graphs not to copy it
        assert call.args[0].meta["tensor_dict"]["_dynamo_static_input_type"]


@pytest.mark.parametrize("fp8", [False, True])
def test_continuous_batching(fp8, device):
    """On a GPU, under CUDA graphs. Each token has to be a likeliest one, up to rounding."""
    model = packed(fp8=fp8, initializer_range=0.1).to(device)
    prompts = [[5, 9, 7], [8, 3, 4, 11, 6], [12]]
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=32, use_cuda_graph=device == "cuda"
        ),
        progress_bar=False,
    )
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        logits = model(tokens).logits[0, -5:-1].float()
        chosen = logits.gather(1, tokens[0, -4:, None])
        assert len(result.generated_tokens) == 4
        assert (logits.amax(1, keepdim=True) - chosen).max() < 0.4 * logits.std()
