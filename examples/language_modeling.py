"""The user's text as sequences for a causal language model, and a Trainer for them."""

import argparse
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from common import load_pretrained, plain_errors, training_arguments
from lightning_sp24.data_files import DataError, read_texts

Example = dict[str, Tensor]

_HELD_OUT_SHARE = 0.05
_MOST_VALIDATION_SEQUENCES = 128
_TEXTS_AT_ONCE = 4096


class Corpus(NamedTuple):
    train: list[str]
    validation: list[str] | None


class Task(NamedTuple):
    model: Any
    tokenizer: Any
    train: Dataset[Example]
    validation: Dataset[Example]


def load_task(options: argparse.Namespace) -> Task:
    """The pretrained `--model`, and `--data` in its tokens."""
    corpus = read_corpus(options)
    model, tokenizer = load_pretrained(transformers.AutoModelForCausalLM, options)
    return make_task(model, tokenizer, corpus, options.sequence_length)


@plain_errors()
def read_corpus(options: argparse.Namespace) -> Corpus:
    train = read_texts(options.data, options.column)
    return Corpus(train, options.validation and read_texts(options.validation, options.column))


@plain_errors()
def make_task(model: Any, tokenizer: Any, corpus: Corpus, length: int) -> Task:
    train = _to_sequences(corpus.train, tokenizer, length)
    if corpus.validation:
        validation = _to_sequences(corpus.validation, tokenizer, length)
    else:
        split = len(train) - math.ceil(len(train) * _HELD_OUT_SHARE)
        train, validation = train[:split], train[split:]
    if not (len(train) and len(validation)):
        raise DataError(
            f"The text fills {len(train)} training and {len(validation)} validation sequences "
            f"of {length} tokens. Add text, or lower --sequence-length."
        )
    validation = validation[:: math.ceil(len(validation) / _MOST_VALIDATION_SEQUENCES)]
    return Task(model, tokenizer, _as_dataset(train), _as_dataset(validation))


def make_trainer(
    task: Task, options: argparse.Namespace, callbacks: list[transformers.TrainerCallback]
) -> transformers.Trainer:
    return transformers.Trainer(
        task.model,
        training_arguments(options),
        data_collator=transformers.default_data_collator,
        train_dataset=task.train,
        eval_dataset=task.validation,
        processing_class=task.tokenizer,
        callbacks=callbacks,
    )


def _to_sequences(texts: list[str], tokenizer: Any, length: int) -> Tensor:
    """The texts, a line each, as one stream of tokens cut into rows. No row needs padding."""
    pieces = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        lines = [f"{text}\n" for text in texts[start : start + _TEXTS_AT_ONCE]]
        encoded = tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
        pieces.append(torch.tensor([token for line in encoded for token in line]))
    tokens = torch.cat(pieces)
    return tokens[: len(tokens) // length * length].view(-1, length)


def _as_dataset(sequences: Any) -> Dataset[Example]:
    return StackDataset(input_ids=sequences, labels=sequences)  # the model shifts the labels
