"""Fine-tune a causal language model into 2:4, using PyTorch Lightning."""

import math
from collections.abc import Sequence

import lightning
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import (
    PRETRAINED_RECIPES,
    WARMUP_SHARE,
    has_bf16_gpu,
    make_parser,
    parse_options,
    print_outcome,
)
from language_modeling import Example, load_task
from lightning_sp24 import Sparse24Callback


class LanguageModel(lightning.LightningModule):
    """An ordinary LightningModule: it knows nothing about sparsity."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.model = model.train()  # from_pretrained returns it in evaluation mode
        self.learning_rate = learning_rate

    def training_step(self, batch: Example) -> Tensor:
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Example) -> None:
        self.log("val_loss", self.model(**batch, use_cache=False).loss)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.0)
        steps = self.trainer.max_steps
        scheduler = transformers.get_scheduler(
            "linear", optimizer, int(WARMUP_SHARE * steps), steps
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, PRETRAINED_RECIPES)
    parser.add_argument("--model", required=True, help="a hub name or a local folder")
    options = parse_options(parser, argv)
    task = load_task(options)
    module = LanguageModel(task.model, options.learning_rate)
    train = DataLoader(task.train, options.batch_size, shuffle=True)
    validation = DataLoader(task.validation, options.batch_size)

    callback = Sparse24Callback(recipe=options.recipe, backend=options.backend)
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        precision="bf16-mixed" if has_bf16_gpu() else "32-true",  # sparse GEMMs are 16-bit
        max_steps=options.steps,
        max_epochs=math.ceil(options.steps / len(train)),  # for the progress bar
        gradient_clip_val=1.0,
        logger=CSVLogger(options.output, name="logs"),
        log_every_n_steps=max(options.steps // 10, 1),
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[] if options.dense else [callback],  # the only change that sparsity needs
    )

    def held_out_loss() -> float:
        return trainer.validate(module, validation, verbose=False)[0]["val_loss"]

    losses = {"before training": held_out_loss()}
    trainer.fit(module, train)
    losses["after training"] = held_out_loss()

    task.model.save_pretrained(options.output)
    task.tokenizer.save_pretrained(options.output)
    print_outcome(callback, losses, options.output)


if __name__ == "__main__":
    main()
