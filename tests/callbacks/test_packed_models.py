"""A trainer that meets a model after `pack_for_inference`."""

import gc
import weakref

import pytest

from lightning_sp24 import pack_for_inference, restore
from tests import oracle
from tests.callbacks import runs
from tests.callbacks.regression import Regression, fit
from tests.callbacks.runs import LightningRun, small_llama
from tests.callbacks.test_keep import pruned_llama, zeros


def test_training_a_packed_model_names_the_remedy(make_run, tmp_path):
    model = pruned_llama(only="mlp").bfloat16()
    pack_for_inference(model)
    with pytest.raises(ValueError, match=r"packed for inference.*Call restore\(model\) first"):
        make_run(model, tmp_path, 1).fit()
    restore(model)
    make_run(model, tmp_path, 1).fit()
    oracle.assert_same(zeros(model), zeros(pruned_llama(only="mlp")))


def test_lightning_saves_a_model_that_was_packed_after_fit(tmp_path):
    run = LightningRun(small_llama(), tmp_path, 2).fit()
    expected = runs.weights(run.model.bfloat16())
    pack_for_inference(run.model)
    run.trainer.save_checkpoint(tmp_path / "packed.ckpt")
    saved = run.load_plainly(tmp_path / "packed.ckpt")
    oracle.assert_same(runs.weights(saved.bfloat16()), expected)


def test_packing_after_a_run_frees_the_dense_weights():
    callback = fit(module := Regression())
    dense = weakref.ref(module.net[0].weight)
    pack_for_inference(module.bfloat16())
    module.trainer.strategy.optimizers = []
    gc.collect()
    assert callback.report().converted
    assert dense() is None
