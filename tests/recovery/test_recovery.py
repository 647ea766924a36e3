"""`prune` with `recover_tokens`."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import prune
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning.oneshot import prune as oneshot
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.recovery import checkpoints, feed, loop, replicas
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.test_prune import t5
from tests.mixtures import mixture
from tests.pruning.conftest import quick_solvers  # noqa: F401
from tests.training.test_distillation_without_logits import encoder, with_fused_head

pytestmark = [
    pytest.mark.usefixtures("quick_solvers"),
    pytest.mark.filterwarnings("ignore:Recovery has made", "ignore:.*experts saw fewer"),
]
IDS = torch.randint(models.VOCABULARY, (64, 16), generator=torch.Generator().manual_seed(0))


def llama():
    return runs.small_llama(initializer_range=0.2).eval()


@torch.no_grad()
def divergence(model, dense):
    own, theirs = (network.cpu()(IDS).logits.log_softmax(2) for network in (model, dense))
    return F.kl_div(own, theirs, reduction="sum", log_target=True)


def test_it_nears_the_dense_model_under_the_one_shot_masks(device, capsys, monkeypatch):
    monkeypatch.setattr(loop.learning_rate, "_FRACTION", 0.02)  # so that a short run shows it
    prune(once := llama().to(device), IDS.split(4), layers="all")  # where recovery prunes too
    once.cpu()
    report = prune(model := llama(), IDS.split(4), layers="all", device=device, recover_tokens=4000)
    assert divergence(model, llama()) < 0.9 * divergence(once, llama())
    for own, other in zip(model.parameters(), once.parameters(), strict=True):
        assert (own == 0).equal(other == 0)
        assert own.requires_grad
    assert model.lm_head.weight.equal(llama().lm_head.weight)
    assert list(map(type, model.modules())) == list(map(type, llama().modules()))
    losses = [network(IDS[-4:], labels=IDS[-4:]).loss.item() for network in (llama(), once, model)]
    assert [report.loss_before, report.one_shot, report.loss_after] == pytest.approx(losses, 1e-3)
    assert 4000 <= report.recovered_tokens < 4300
    printed = capsys.readouterr()
    assert "held-out loss" in printed.err
    assert f"{report.loss_after:.3f} after recovering" in printed.out.splitlines()[-1]


def test_an_odd_vocabulary_samples_the_text_that_it_would_unaligned():
    model, cpu = runs.small_llama(initializer_range=0.2, vocab_size=67).eval(), torch.device("cpu")
    writer = replicas.for_sampling(model, cpu)
    assert writer(IDS).logits.stride(1) == 128
    assert sampling.sample_text(writer, 64, 16, cpu).equal(sampling.sample_text(model, 64, 16, cpu))


def test_an_odd_vocabulary_recovers_as_it_would_unaligned(device, monkeypatch):
    def recovered():
        model = runs.small_llama(initializer_range=0.2, vocab_size=67).eval()
        return prune(model, IDS.split(4), device=device, recover_tokens=600), model

    report, model = recovered()
    monkeypatch.setattr(loop, "align_heads", lambda _: None)
    expected, plain = recovered()
    tolerance = 1e-5 if device == "cpu" else 0.01
    assert report.loss_after == pytest.approx(expected.loss_after, rel=tolerance)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    assert "forward" not in vars(model.lm_head)


@pytest.fixture
def trained_on(monkeypatch):
    """The sequences of the training steps."""
    rows, step = [], feed.Feed.step

    def noting(*arguments):
        batches = step(*arguments)
        rows.extend(sorted(row) for batch in batches for row in batch.input.tolist())
        return batches

    monkeypatch.setattr(feed.Feed, "step", noting)
    return rows


@pytest.mark.parametrize("sampled", [None, 320])
def test_an_epoch_has_all_the_text_but_the_held_out(sampled, trained_on):
    batches = ({"input_ids": ids, "labels": ids} for ids in IDS.split(4))
    prune(llama(), batches, recover_tokens=960 + (sampled or 0), sampled_tokens=sampled)
    given = [sorted(row) for row in IDS.tolist()]
    assert all(row in trained_on for row in given[:60])
    assert not any(row in trained_on for row in given[60:])
    assert len({tuple(row) for row in trained_on if row not in given}) == (sampled or 0) // 16


@pytest.mark.parametrize("as_batch", [torch.clone, lambda ids: {"input_ids": ids, "labels": ids}])
def test_sampled_text_takes_every_other_place_in_calibration(as_batch, monkeypatch):
    given, solve = [], oneshot.solve
    monkeypatch.setattr(oneshot, "solve", lambda *call: given.extend(call[1]) or solve(*call))
    model = runs.small_llama(max_position_embeddings=16)
    prune(model, map(as_batch, IDS.split(4)), recover_tokens=100, sampled_tokens=1000)
    are_sampled = [
        not batch.input.equal(ids) for batch, ids in zip(given, IDS.split(4), strict=True)
    ]
    assert are_sampled == [False, True] * 7 + [False, False]  # the last is held out
    assert len(torch.cat([batch.input for batch in given]).unique(dim=0)) == 64


@pytest.mark.parametrize(("tokens", "fitting"), [(13_000, 23), (13_000, 500), (300, 0), (9999, 7)])
def test_micro_batches_fit_and_have_one_shape(tokens, fitting, monkeypatch):
    monkeypatch.setattr(feed, "_TOKENS_ON_CPU", 16 * fitting)
    dealer = feed.Feed(llama(), sampling.as_batches(IDS), tokens, Ranks(1, None))
    sizes = [len(batch.input) for batch in dealer.step(0)]
    assert sum(sizes) == dealer.per_step
    assert len(set(sizes)) == 1
    assert min(fitting, dealer.per_step) / 2 < sizes[0] <= max(fitting, 1)


@pytest.mark.gpu
def test_micro_batches_grow_into_the_memory_that_the_first_step_leaves(monkeypatch):
    counts, step = [], loop.Recovery._step
    monkeypatch.setattr(feed, "_tokens_that_fit", lambda *_: 64)
    monkeypatch.setattr(
        loop.Recovery, "_step", lambda *call: counts.append(len(call[3])) or step(*call)
    )
    prune(llama().cuda(), IDS.split(4), recover_tokens=1024)
    assert counts == [2] + [1] * 7


def test_it_reads_on_past_calibration_but_not_for_ever(trained_on, monkeypatch):
    monkeypatch.setattr("lightning_sp24.pruning.budget.MOST_BATCHES", 4)
    endless = (IDS[index % 64][None] for index in itertools.count())
    prune(llama(), endless, recover_tokens=320)
    assert len({*map(tuple, trained_on)}) == 19


def padded(ids):
    return {"input_ids": ids, "attention_mask": (torch.arange(16) < ids[:, :1] % 8 + 8).long()}


MODELS = {
    "its own text": (lambda: runs.small_llama(max_position_embeddings=16), None),
    "padding": (llama, padded),
    "bf16": (lambda: llama().bfloat16(), padded),
    "trained by TRL": (lambda: with_fused_head(llama()), padded),
    "experts": (mixture, padded),
    "encoder": (encoder, padded),
    "encoder and decoder": (t5, torch.clone),
    "no transformer": (lambda: nn.Sequential(models.mlp()), torch.sin),
}


@pytest.mark.parametrize("kind", MODELS)
def test_what_can_be_pruned_can_recover(kind):
    make, as_batch = MODELS[kind]
    batches = as_batch and [as_batch(ids % 50) for ids in IDS[:32].split(4)]
    once = copy.deepcopy(model := make())
    vars(once).pop("forward", None)
    first, report = prune(once, batches), prune(model, batches, recover_tokens=100)
    assert report.pruned == first.pruned
    assert report.one_shot == pytest.approx(first.score)
    assert report.score != report.one_shot
    for own, other in zip(model.parameters(), once.parameters(), strict=True):
        assert own.dtype == other.dtype
        assert own.dim() == 1 or (own == 0).equal(other == 0)


def test_sampled_text_calibrates_beside_padded_batches():
    model, batches = runs.small_llama(max_position_embeddings=32), map(padded, IDS.split(4))
    report = prune(model, batches, layers="all", recover_tokens=100, sampled_tokens=320)
    assert len(report.pruned) == 7 * model.config.num_hidden_layers
    assert report.calibration_batches == 15


def interrupt_after(steps, monkeypatch):
    left, step = iter(range(steps, -1, -1)), feed.Feed.step

    def counting(*arguments):
        if next(left, None) == 0:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(feed.Feed, "step", counting)
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_WORK_OVER_SAVING", 0)


def test_it_goes_on_exactly_from_its_checkpoint(tmp_path, monkeypatch, capsys):
    options = {"recover_tokens": 600, "sampled_tokens": 64}
    prune(whole := llama(), IDS.split(4), **options)
    interrupt_after(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt, match="is as it was"):
        prune(model := llama(), IDS.split(4), **options, checkpoint=tmp_path)
    oracle.assert_same(model.state_dict(), llama().state_dict())
    (tmp_path / "after-999").mkdir()  # as a kill leaves it
    for factor, batches, difference in ((2, IDS, "model"), (1, IDS.flip(0), "text")):
        (changed := llama()).lm_head.weight.data *= factor
        with pytest.raises(ValueError, match=f"with another {difference}\\."):
            prune(changed, batches.split(4), **options, checkpoint=tmp_path)
    capsys.readouterr()
    prune(model, IDS.split(4), **options, checkpoint=tmp_path)
    oracle.assert_same(model.state_dict(), whole.state_dict())
    assert "pruning on" not in capsys.readouterr().err
    (last,) = tmp_path.glob("after-*")
    next(last.glob("*.distcp")).write_bytes(b"damaged")
    with pytest.raises(ValueError, match="is damaged"):
        prune(llama(), IDS.split(4), **options, checkpoint=tmp_path)


def test_a_run_that_diverges_leaves_the_model(monkeypatch):
    monkeypatch.setattr(loop.learning_rate, "to_recover", lambda *_: 1e30)
    with pytest.raises(ValueError, match="has diverged"):
        prune(model := llama(), IDS.split(4), recover_tokens=600)
    oracle.assert_same(model.state_dict(), llama().state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recover_tokens": -1}, "must be an int"),
        ({"recover_tokens": 1e6}, "must be an int"),
        ({"sampled_tokens": 5}, "need `recover_tokens`"),
        ({"recover_tokens": 5, "sampled_tokens": 5}, "cannot sample"),
        ({"recover_tokens": 5, "checkpoint": "."}, "holds other files"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises((ValueError, FileExistsError), match=message):
        prune(encoder(), IDS.split(4), **options)
    assert "pruning on" not in capsys.readouterr().err


def test_text_in_bulk_goes_on_from_the_end_of_each_span(device, monkeypatch):
    monkeypatch.setattr(sampling, "_SPAN", 8)
    monkeypatch.setattr(sampling, "_CONTEXT", 2)
    (model := llama()).lm_head.weight.data *= 1e5  # so that the likeliest token is all but certain
    ids = sampling.sample_text(model, 26, 13, torch.empty(0, device=device).device, bulk_seed=1)[1]
    for span, written in ((ids[:8], 7), (torch.cat((ids[:1], ids[6:])), 5)):
        assert span[-written:].equal(model(span[None]).logits[0, -written - 1 : -1].argmax(1))
