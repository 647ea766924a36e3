"""Pruning, saving and inspecting mixture-of-experts models."""

import copy
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from benchmarks import baselines
from lightning_sp24 import (
    Sparse24Session,
    Sparse24Warning,
    cli,
    load_packed,
    pack_for_inference,
    prune,
    save_packed,
)
from lightning_sp24.conversion import unstacking
from lightning_sp24.pruning.solve import mlp_solver
from lightning_sp24.pruning.solve.pruner import Pruner
from lightning_sp24.pruning.solve.statistics import Statistics
from tests import oracle
from tests.mixtures import TRANSPOSED, are_24, families, mixture, pruned_by_magnitude, stacks
from tests.pruning.test_oneshot import everything, quick, token_batches
from tests.serving.test_packed_file import index_of


@quick
@families
def test_auto_takes_routed_and_shared_experts_and_nothing_else(family, device):
    model, batches = mixture(family), token_batches()
    dense, before = copy.deepcopy(model), everything(model)
    report = prune(model, batches, device=device)
    assert everything(model) == before

    weights = dense.state_dict()
    changed = {name for name, it in model.state_dict().items() if not it.equal(weights[name])}
    shared = {name for name in weights if "shared_expert" in name}
    assert changed == stacks(model).keys() | shared
    assert are_24(model) == [True, True]
    assert len(report.pruned) == 8 + len(shared)
    losses = [it(batches[-1], labels=batches[-1]).loss.item() for it in (dense, model)]
    assert [report.loss_before, report.loss_after] == pytest.approx(losses, rel=1e-5)


def test_experts_keep_the_outputs_better_than_by_magnitude_and_are_refitted(monkeypatch):
    monkeypatch.setattr("lightning_sp24.pruning.budget.REFIT_STEPS", 80)
    dense = mixture("gpt_oss", num_local_experts=2, num_experts_per_tok=1)
    dense.model.layers[0].post_attention_layernorm.weight.data *= torch.randn(16).exp()
    *batches, unseen = token_batches(5, 32)
    ours = copy.deepcopy(dense)
    assert len(prune(ours, batches).refitted) == 4
    errors = [
        (it(unseen).logits - dense(unseen).logits).norm()
        for it in (ours, pruned_by_magnitude(copy.deepcopy(dense)))
    ]
    assert errors[0] < 0.6 * errors[1]


@quick
def test_each_expert_is_calibrated_on_its_own_tokens_without_padding(monkeypatch):
    model, ids, calls, found, solve = mixture(), token_batches(2), [], {}, Pruner.prune
    real = torch.arange(16) < torch.randint(8, 16, (12, 1))
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: calls.append(x)):
        model(ids[0], real)

    def record(self, names, statistics):
        found.update({name: statistics.grams[statistics.sources[name]][0] for name in names})
        solve(self, names, statistics)

    monkeypatch.setattr(Pruner, "prune", record)
    prune(model, [{"input_ids": it, "attention_mask": real} for it in ids])
    ((rows, routing, _),) = calls
    for expert in range(4):
        own = rows[(routing == expert).any(1) & real.flatten()]
        gram = found[f"model.layers.0.mlp.experts.{expert}.gate_up_proj"]
        torch.testing.assert_close(gram, own.T @ own, rtol=1e-4, atol=1e-3)


@quick
@pytest.mark.parametrize("pattern", ["rowwise", "transposable"])
def test_an_expert_with_few_tokens_or_none_is_named_and_ends_24(pattern):
    model = mixture("gpt_oss", num_experts_per_tok=1)
    model.model.layers[0].mlp.router.bias.data[3] = -1e4
    unrouted = [it[3].clone() for it in stacks(model).values()]
    with pytest.warns(Sparse24Warning, match="4 experts saw fewer tokens"):
        report = prune(model, [torch.randint(64, (1, 15))], pattern=pattern)
    assert sum(report.underfed_experts.values()) == 15
    assert report.underfed_experts["model.layers.0.mlp.experts.3"] == 0
    assert are_24(model) == [True, True]
    for stack, dense in zip(stacks(model).values(), unrouted, strict=True):
        if pattern == "rowwise":
            assert stack[3].equal(baselines.magnitude(dense, None))
        else:
            assert all(map(oracle.is_24_both_ways, stack))


@quick
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"layers": "*.experts.down_proj"}, [False, True]),
        ({"exclude": "*.down_proj"}, [True, False]),
        ({"layers": "all", "exclude": "*.experts"}, [False, False]),
        ({"layers": lambda _, layer: layer.out_features == 32}, [True, False]),
    ],
    ids=["a stack's name", "a layer's name", "the module", "a callable"],
)
def test_a_selection_can_name_the_stacks(options, expected):
    prune(model := mixture(), token_batches(), **options)
    assert are_24(model) == expected


class Listed(nn.Module):
    """Experts as ordinary MLPs, of which the last gets no token."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8)) for _ in range(3)
        )

    def forward(self, x):
        routing, output = self.gate(x)[:, :2].argmax(1), x.clone()
        for index, expert in enumerate(self.experts):
            output[routing == index] += expert(x[routing == index])
        return output


@quick
@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_list_of_mlps_ends_24_and_its_router_stays(layers, depth):
    model = nn.Sequential(*(Listed() for _ in range(depth)))
    router = model[0].gate.weight.clone()
    with pytest.warns(Sparse24Warning, match=r"0\.experts\.2 \(0 tokens\)"):
        prune(model, [*torch.randn(3, 200, 8)], layers=layers)
    assert all(oracle.rows_are_24(it.weight) for mlp in model[0].experts for it in mlp[::2])
    assert model[0].gate.weight.equal(router)


@quick
def test_a_mixture_that_the_batches_never_reach_stays_dense():
    model = Listed()
    model.spare = Listed()
    before = copy.deepcopy(model.spare.state_dict())
    with pytest.warns(Sparse24Warning, match="stay dense: spare.experts.0"):
        report = prune(model, [*torch.randn(3, 200, 8)])
    assert report.underfed_experts == {"experts.2": 0}
    oracle.assert_same(model.spare.state_dict(), before)


@quick
def test_experts_that_get_the_same_first_token_keep_their_own_statistics():
    first, second = (nn.Linear(8, 8) for _ in range(2))
    model = nn.ModuleDict({"experts": nn.ModuleList((first, second))})
    statistics = Statistics(model, {"a": first, "b": second}, torch.device("cpu"), 8)
    shared, own = torch.randn(1, 8), torch.randn(5, 8)
    for name, rows in [("a", shared), ("b", shared), ("b", own)]:
        statistics.add(name, rows)
    torch.testing.assert_close(statistics.grams["b"][0], shared.T @ shared + own.T @ own)


@quick
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_run_solves_an_expert_as_prune_does(family, monkeypatch):
    """From the same tokens and gradients: those of the loss, which is all that the model gives."""

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = mixture(family)

        def forward(self, ids):
            return self.model(ids, labels=ids).loss

    monkeypatch.setattr(mlp_solver, "refit", lambda *_: None)
    at_once, ids = Loss(), torch.randint(64, (2, 16))
    in_run = copy.deepcopy(at_once)
    optimizer = torch.optim.SGD(in_run.parameters(), lr=0.0)
    with warnings.catch_warnings(action="ignore"):
        assert prune(at_once, [ids]).underfed_experts
        with Sparse24Session(in_run, optimizer, recipe="prune", total_steps=2):
            for _ in range(2):
                in_run(ids).backward()
                optimizer.step()
    assert are_24(in_run.model) == [True, True]
    torch.testing.assert_close(stacks(in_run.model), stacks(at_once.model), rtol=0, atol=1e-3)


def test_a_selection_of_routers_alone_says_so():
    with pytest.raises(ValueError, match=r"leaves no layer.*Narrow `exclude`"):
        prune(Listed(), [torch.randn(8, 8)], layers="all", exclude="experts")


@quick
def test_experts_that_compute_something_else_stay_dense_and_say_so(monkeypatch):
    experts = type((model := mixture()).model.layers[0].mlp.experts)
    forward = experts.forward
    monkeypatch.setattr(experts, "forward", lambda *args: 2 * forward(*args))
    with pytest.warns(Sparse24Warning, match="stay dense: .*experts.gate_up_proj"):
        prune(model, token_batches(), layers="all")
    assert are_24(model) == [False, False]


@quick
def test_an_error_leaves_the_stacks_in_place(monkeypatch):
    model, batches = mixture(), token_batches()
    values, before = copy.deepcopy(model.state_dict()), everything(model)
    monkeypatch.setattr(Pruner, "prune", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prune(model, batches)
    assert everything(model) == before
    oracle.assert_same(model.state_dict(), values)


@families
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_trial_run_allows_for_rounding(family, dtype):
    assert len(unstacking.unstack(mixture(family).to(dtype))) == 1


@families
def test_a_packed_file_holds_the_stacks_compact_and_exact(family, tmp_path):
    model, file = pruned_by_magnitude(mixture(family).bfloat16()), tmp_path / "packed"
    save_packed(model, file)
    stored = load_file(file)
    assert index_of(file)["version"] == 2
    for name, stack in stacks(model).items():
        values, positions = stored[f"{name}:values"], stored[f"{name}:positions"]
        assert values.nbytes + positions.nbytes == 0.5625 * stack.nbytes
        assert values.flatten().equal(stack[stack != 0])
    with torch.device("meta"):
        blank = transformers.AutoModelForCausalLM.from_config(model.config)
    with pytest.warns(Sparse24Warning, match=r"experts take their full memory.*multiples of 64"):
        loaded = load_packed(blank, file)
    oracle.assert_same(loaded.state_dict(), model.state_dict())
    ids = token_batches(1)[0]
    assert loaded(ids).logits.equal(model(ids).logits)


@pytest.mark.filterwarnings("ignore:.*padded to multiples of 64")
def test_packing_says_which_stacks_it_leaves():
    model = pruned_by_magnitude(mixture().bfloat16())
    with pytest.raises(ValueError, match=r"No layer can be packed\. These 2:4 experts"):
        pack_for_inference(model)
    query = model.model.layers[0].self_attn.q_proj.weight.data
    query *= oracle.rowwise_mask(query)
    with pytest.warns(Sparse24Warning, match=r"experts take their full memory.*multiples of 64"):
        assert len(pack_for_inference(model).packed) == 1


@quick
@pytest.mark.parametrize("family", ["qwen3_moe", *TRANSPOSED])
def test_the_commands_prune_and_inspect_a_folder(family, tmp_path, capsys):
    mixture(family).save_pretrained(tmp_path / "dense")
    options = [f"--out={tmp_path / 'out'}", "--tokens=512", "--device=cpu"]
    assert cli.main(["prune", str(tmp_path / "dense"), *options]) == 0
    assert all(are_24(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")))
    capsys.readouterr()
    cli.main(["inspect", str(tmp_path / "out")])
    rows = [it for it in capsys.readouterr().out.splitlines() if ".experts." in it]
    assert {it.split()[-2] for it in rows if "_bias" not in it} == {"row-wise"}
