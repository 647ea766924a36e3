"""From adapters on a 2:4 base to a model that can be shipped."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

from lightning_sp24 import Sparse24Warning, merge_lora, pack_for_inference
from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.test_keep import pruned_llama, with_lora
from tests.callbacks.test_prune import uneven_llama
from tests.nn import test_experts

IDS = torch.randint(models.VOCABULARY, (64, 16), generator=torch.Generator().manual_seed(0))


def test_the_kept_weights_are_the_least_squares_fit_under_the_old_mask():
    base = nn.Sequential(nn.Linear(16, 8, bias=False))
    base[0].weight.data *= (mask := oracle.rowwise_mask(base[0].weight)).float()
    adapted = with_lora(base, target_modules=["0"], init_lora_weights=False)
    rows = torch.randn(2048, 16) @ (torch.eye(16) + 0.4 * torch.randn(16, 16))
    wanted = adapted(rows).detach()
    solutions = (
        rows[:, kept] @ torch.linalg.lstsq(rows[:, kept], column).solution
        for kept, column in zip(mask.bool(), wanted.T, strict=True)
    )
    least = torch.stack([*solutions], 1).dist(wanted)
    with pytest.warns(Sparse24Warning, match="Pass `batches`"):
        dropping = merge_lora(copy.deepcopy(adapted)).model
    merged = merge_lora(adapted, rows.split(128)).model
    assert (merged[0].weight != 0).equal(mask.bool())
    assert merged(rows).dist(wanted) < 1.03 * least < 0.9 * dropping(rows).dist(wanted)


@pytest.mark.filterwarnings("ignore:Keeping", "ignore:.*experts saw fewer")
@pytest.mark.parametrize("kind", ["lora", "dora", "experts"])
def test_a_fitted_merge_is_nearer_to_the_adapted_model(kind):
    if kind == "experts":
        base = test_experts.masked_copy(test_experts.mixture(), "rowwise")
        adapted = test_experts.with_adapters(base)
    else:
        options = {"init_lora_weights": False, "lora_alpha": 1, "use_dora": kind == "dora"}
        adapted = with_lora(pruned_llama(only="mlp"), **options)
    ids = IDS % 8  # so that the layers' inputs are correlated
    wanted, dropping = adapted(ids).logits, merge_lora(copy.deepcopy(adapted)).model
    merged = merge_lora(adapted, ids.split(4)).model
    assert merged(ids).logits.dist(wanted) < 0.8 * dropping(ids).logits.dist(wanted)
    for own, other in zip(merged.parameters(), dropping.parameters(), strict=True):
        assert (own == 0).equal(other == 0)


def test_bad_batches_leave_the_adapters_as_they_were():
    adapted = with_lora(pruned_llama(), init_lora_weights=False)
    before, logits = runs.weights(adapted), runs.logits(adapted)
    with pytest.raises(ValueError, match="is empty"):
        merge_lora(adapted, [])
    oracle.assert_same(runs.weights(adapted), before)
    assert runs.logits(adapted).equal(logits)


@pytest.mark.filterwarnings("ignore:Keeping")
@pytest.mark.usefixtures("quick_solvers")
@pytest.mark.parametrize("batches", [None, [IDS[:4]]])
def test_a_packed_base_merges_as_an_ordinary_one(batches):
    def merged(is_packed):
        base = pruned_llama(only="mlp").bfloat16()
        if is_packed:
            pack_for_inference(base)
        torch.manual_seed(1)
        return merge_lora(with_lora(base, init_lora_weights=False), batches).model

    oracle.assert_same(merged(True).state_dict(), merged(False).state_dict())


def test_what_huggingface_saves_loads_onto_the_original_base(tmp_path, recwarn):
    seen = {}
    model = with_lora(uneven_llama())

    def note(step):
        seen[step] = runs.logits(model)

    run = runs.HuggingFaceRun(model, tmp_path, 4, after_step=note, recipe="prune").fit()
    run.trainer.save_model(tmp_path / "end")
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "bin", safe_serialization=False)
    folders = {run.checkpoint(1): 1, run.checkpoint(3): 3, tmp_path / "end": 4, tmp_path / "bin": 4}
    for folder, step in folders.items():
        loaded = peft.PeftModel.from_pretrained(uneven_llama(), folder)
        torch.testing.assert_close(runs.logits(loaded), seen[step])
    assert not [warning for warning in recwarn if "base model" in str(warning.message)]


def test_what_lightning_saves_loads_onto_the_original_base(tmp_path, recwarn):
    run = runs.LightningRun(with_lora(uneven_llama()), tmp_path, 4, recipe="prune").fit()
    run.model.save_pretrained(tmp_path / "end")
    module = models.LanguageModule.load_from_checkpoint(
        run.checkpoint(4), "cpu", weights_only=True, model=with_lora(uneven_llama())
    )
    for loaded in (module.model, peft.PeftModel.from_pretrained(uneven_llama(), tmp_path / "end")):
        torch.testing.assert_close(runs.logits(loaded), runs.logits(run.model))
    assert not [warning for warning in recwarn if "base model" in str(warning.message)]
