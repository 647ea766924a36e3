"""A small Lightning task, for tests that need no language model."""

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_sp24 import Sparse24Callback
from tests import models, oracle


class Steps:
    """A regression by a small MLP, for a LightningModule of either namespace."""

    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        torch.manual_seed(0)
        self.net = models.mlp()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch), batch)

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.net(batch), batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return data()


class Regression(Steps, lightning.LightningModule):
    pass


def data(batches=2):
    rows = torch.randn(8 * batches, 16, generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_size=8)


def fit(module, *others, device="cpu", options=None, **overrides):
    callback = Sparse24Callback(**options or {})
    models.lightning_trainer([callback, *others], device, **overrides).fit(module)
    return callback


def is_24(module):
    matrices = [weight for weight in module.state_dict().values() if weight.dim() == 2]
    return bool(matrices) and all(map(oracle.is_24_both_ways, matrices))


def calls(callback):
    (count,) = {layer.calls for layer in callback.report().converted}
    return count
