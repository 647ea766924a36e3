"""The warning about a mask that keeps moving."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_sp24 import Sparse24Callback
from lightning_sp24.training.metrics.flip_watch import FlipWatch
from tests import models


def alarms(caught):
    return [str(it.message) for it in caught if "not settling" in str(it.message)]


class Regression(lightning.LightningModule):
    def __init__(self, learning_rate, weight_decay):
        super().__init__()
        self.model, self.teacher = models.mlp(), models.mlp().requires_grad_(False)
        self.settings = {"lr": learning_rate, "weight_decay": weight_decay}

    def training_step(self, batch):
        return (self.model(batch) - self.teacher(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), **self.settings)


@pytest.mark.parametrize(("learning_rate", "expected"), [(3e-3, 0), (0.1, 1)])
def test_a_run_warns_once_if_its_learning_rate_keeps_the_mask_moving(
    learning_rate, expected, recwarn
):
    options = {"schedule": [{"start": 0}], "pattern": "rowwise", "log_every_n_steps": 10}
    callback = Sparse24Callback(layers="model", **options)
    trainer = models.lightning_trainer([callback], max_steps=350)
    trainer.fit(Regression(learning_rate, 1.0), DataLoader(torch.randn(2800, 16), 8))
    assert len(alarms(recwarn)) == expected
    assert all("masked_decay" in message for message in alarms(recwarn))


@pytest.mark.parametrize(
    ("interval", "rate", "expected"),
    [
        (1, lambda step: 0.02, 0),
        (1, lambda step: 0.3 * 0.998**step, 0),
        (1, lambda step: 0.3 if step % 200 == 0 else 0.01, 0),
        (40, lambda step: 0.1, 0),
        (None, lambda step: 0.3, 0),
        (1, lambda step: 0.1, 1),
        (1, lambda step: step / 10_000, 1),
        (40, lambda step: 0.35, 1),
    ],
)
def test_only_a_rate_that_stays_high_counts(interval, rate, expected, recwarn):
    watch = FlipWatch()
    for step in range(0, 1000, 10):
        watch.see(step - step % (interval or 1), interval, rate(step))
    assert len(alarms(recwarn)) == expected
