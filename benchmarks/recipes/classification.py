"""A pretrained encoder, fine-tuned to classify short texts with every encoder Linear pruned."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

from benchmarks.models import Batch
from benchmarks.recipes import pruning
from benchmarks.recipes.runs import DEVICE, Scores, Setting, Study, evaluating, fit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, BATCH, LONGEST = 8, 128, 48
VALIDATION_SHARE = 0.1
LAYERS = "all"
LEARNING_RATES = dict.fromkeys(pruning.OPTIONS, 3e-4)


class Examples(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor

    def take(self, rows: Tensor) -> "Examples":
        return Examples(*(column[rows] for column in self))

    def batches(self, order: Tensor) -> list[Batch]:
        """Already on the device. All have one length, so that no kernel is chosen twice."""
        columns = (column.to(DEVICE).split(BATCH) for column in self.take(order))
        return [dict(zip(self._fields, row, strict=True)) for row in zip(*columns, strict=True)]


class Task(NamedTuple):
    model: str
    classes: int
    train: Examples
    validation: Examples
    """Taken from the training file, and never trained on. Every choice is made on it."""
    test: Examples


def load(train: Path, test: Path, model: str = MODEL) -> Task:
    """From two CSV files with the columns `text` and `category`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tables = [_read(train), _read(test)]
    names = sorted({category for table in tables for _, category in table})

    def encode(table: list[tuple[str, str]]) -> Examples:
        texts = [text for text, _ in table]
        tokens = tokenizer(
            texts, padding="max_length", truncation=True, max_length=LONGEST, return_tensors="pt"
        )
        labels = torch.tensor([names.index(category) for _, category in table])
        return Examples(tokens["input_ids"], tokens["attention_mask"], labels)

    whole, held_out = map(encode, tables)
    order = torch.randperm(len(whole.labels), generator=torch.Generator().manual_seed(0))
    spared = max(round(VALIDATION_SHARE * len(order)), 1)
    return Task(model, len(names), whole.take(order[spared:]), whole.take(order[:spared]), held_out)


def score(task: Task, setting: Setting, seed: int) -> Scores:
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        task.model, num_labels=task.classes, dtype=torch.float32
    )
    shuffling = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(len(task.train.labels), generator=shuffling) for _ in range(EPOCHS)]
    fit(model, task.train.batches(torch.cat(epochs)), setting)
    return {"validation": accuracy(model, task.validation), "test": accuracy(model, task.test)}


def accuracy(model: nn.Module, examples: Examples) -> float:
    """In percent."""
    with evaluating():
        right = sum(
            (model(**batch).logits.argmax(1) == batch["labels"]).sum()
            for batch in examples.batches(torch.arange(len(examples.labels)))
        )
    return 100 * float(right) / len(examples.labels)


def study(train: Path, test: Path, model: str = MODEL) -> Study:
    settings = {name: pruning.setting(name, rate, LAYERS) for name, rate in LEARNING_RATES.items()}
    title = f"Accuracy of {model} after {EPOCHS} epochs, in percent"
    return Study(title, settings, functools.partial(score, load(train, test, model)))


def _read(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if not {"text", "category"} <= set(rows.fieldnames or ()):
            raise ValueError(f"{path} needs the columns 'text' and 'category'.")
        return [(row["text"], row["category"]) for row in rows]
