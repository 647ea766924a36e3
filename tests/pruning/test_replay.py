"""Each block must be calibrated on exactly what the pruned blocks before it give."""

import collections
import copy
import functools

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import prune
from lightning_sp24.pruning.oneshot import blocks, whole_model
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.replay import Replay
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.pruner import Pruner
from lightning_sp24.pruning.solve.statistics import Statistics
from tests import models
from tests.callbacks.test_prune import t5

pytestmark = [
    pytest.mark.usefixtures("quick_solvers"),
    pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning"),
]
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}


def family(kind, **extra):
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **SIZES | extra)
    return transformers.AutoModel.from_config(config)


class Net(nn.Module):
    def __init__(self, function, block=models.mlp):
        super().__init__()
        self.blocks, self.function = nn.ModuleList(block() for _ in range(3)), function

    def forward(self, x):
        return self.function(*self.blocks, x)


class Sharing(nn.Module):
    """Hands a value to the later blocks on the side."""

    def __init__(self):
        super().__init__()
        self.mlp = models.mlp()

    def forward(self, x, shared):
        return self.mlp(x + shared.setdefault("first", x))


def sharing(a, b, c, x):
    return c(b(a(x, shared := {}), shared), shared)


class Noting(Sharing):
    """The same, through an attribute."""

    def forward(self, x, earlier):
        self.noted = x
        return self.mlp(x + earlier.noted)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)


def ids():
    return (torch.randint(3, 64, (3, 10)),)


def rows():
    return (torch.randn(3, 10, 16),)


GEMMA = {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3}
CASES = {
    "gpt2": (models.gpt2, ids),
    "bert": (lambda: family("bert"), ids),
    "a mask for each kind of block": (lambda: family("gemma2", **GEMMA), ids),
    "one block, called twice": (lambda: family("albert", embedding_size=8), ids),
    "encoder and decoder": (t5, lambda: (*ids(), None, *ids())),
    "torch": (encoder, rows),
    "residuals": (lambda: Net(lambda a, b, c, x: (y := x + a(x)) + c(y + b(y))), rows),
    "a long skip": (lambda: Net(lambda a, b, c, x: c(b(y := a(x)) * y)), rows),
    "in place": (lambda: Net(lambda a, b, c, x: c(b(a(x).mul_(3)).add_(1))), rows),
    "backward": (lambda: Net(lambda a, b, c, x: a(b(c(x)))), rows),
    "conditional": (lambda: Net(lambda a, b, c, x: c(a(x)) if x.sum() > 0 else c(b(x))), rows),
    "a shared container": (lambda: Net(sharing, Sharing), rows),
    "a shared attribute": (lambda: Net(lambda a, b, c, x: c(b(a(x, a), a), c), Noting), rows),
}


@pytest.fixture(autouse=True)
def _exact_sums(monkeypatch):
    """A GPU rounds a Gram matrix's terms to bf16, which would hide a small fault in them."""
    monkeypatch.setattr(layer_solver, "gemm_dtype", lambda device: torch.float32)


@pytest.mark.usefixtures("same_basis")
@pytest.mark.parametrize("case", CASES)
def test_a_block_sees_the_outputs_of_the_pruned_ones_before_it(case, device, monkeypatch):
    make_model, make_batch = CASES[case]
    model, batches = make_model().eval(), [make_batch() for _ in range(4)]
    if case == "conditional":
        batches = [(x.abs() * sign,) for (x,), sign in zip(batches, (1, -1, 1, 1), strict=True)]
    mixed, found, solve = copy.deepcopy(model), [], Pruner.prune
    if case == "a shared attribute":  # which cannot follow a block from device to device
        device = "cpu"

    def record(self, names, statistics):
        sources = {name: statistics.sources[name] for name in statistics.sources.keys() & names}
        found.append({name: statistics.grams[it][0].cpu() for name, it in sources.items()})
        solve(self, names, statistics)

    monkeypatch.setattr(Pruner, "prune", record)
    monkeypatch.setattr(MlpSamples, "tokens_before_held_out", lambda self, step, tokens: tokens)
    report = prune(model, batches, layers="all", device=device)
    assert len(found) > 1
    assert {name for grams in found for name in grams} == set(report.pruned)

    def add(name, _, args):
        expected[name] += args[0].flatten(0, -2).T @ args[0].flatten(0, -2)

    for name in report.pruned:
        mixed.get_submodule(name).register_forward_pre_hook(functools.partial(add, name))
    for grams in found:
        expected = collections.defaultdict(int)
        for batch in batches[:-1]:
            mixed(*batch)
        for name, gram in grams.items():
            assert (gram - expected[name]).norm() < 1e-3 * gram.norm(), name
            mixed.get_submodule(name).load_state_dict(model.get_submodule(name).state_dict())


def test_work_grows_with_depth_and_not_with_its_square():
    def calls(depth):
        model, seen = models.llama(num_hidden_layers=depth), []
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: seen.append(1))
        prune(model, [ids() for _ in range(3)], layers="*.up_proj")
        return len(seen)

    assert calls(5) == calls(2)


@torch.no_grad()
def test_only_the_latest_outputs_are_held():
    model = models.llama(num_hidden_layers=4, use_cache=False).eval()
    replay = Replay(Runner(model, None), [Batch(ids(), {})])
    for block in replay.order[:4]:
        replay.advance(block)
    assert [it.untyped_storage().nbytes() for it in replay._outputs[0]] == [4, 4, 4, 4 * 30 * 32]


def overwriting():
    return nn.Sequential(nn.SiLU(inplace=True), *models.mlp())


@pytest.mark.parametrize("block", [models.mlp, overwriting])
def test_output_gradients_are_those_of_the_whole_model(block, device):
    model, (x,) = Net(lambda a, b, c, x: c(b(a(x))).square().sum(), block), rows()
    runner = Runner(model, torch.zeros(1, device=device).device)
    statistics = Statistics(model, {"first": model.blocks[0][-3]}, runner.device, 1024)
    whole_model.add_output_grams(runner, [Batch((x,), {})], statistics)
    (found,) = statistics.grams.values()
    outputs = []
    model.blocks[0][-3].register_forward_hook(lambda *call: outputs.append(call[2]))
    gradient = torch.autograd.grad(model(x), outputs)[0].flatten(0, 1)
    assert (found[0] - gradient.T @ gradient).norm() < 1e-5 * found.norm()


def test_a_shared_container_is_filled_from_another_device():
    block, shared, (x,) = Sharing(), {}, rows()
    blocks.call_on(torch.device("cpu", 0), torch.device("cpu"), block, (x, shared), {})
    assert shared["first"].equal(x)


def test_blocks_are_found_without_a_list():
    def names(model):
        found = blocks.find_blocks(model)
        return [name for name, it in model.named_modules() if it in found]

    body = nn.Sequential(Sharing(), Sharing())
    assert names(nn.Sequential(nn.Linear(4, 16), body)) == ["0", "1.0", "1.1"]
    assert names(models.mlp()) == [""]
    assert names(t5()) == ["encoder.block.0", "decoder.block.0", "lm_head"]
