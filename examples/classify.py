"""Fine-tune a pretrained model into a 2:4 text classifier, from a CSV or JSON Lines file."""

import argparse
import math
import random
from collections.abc import Sequence
from typing import Any

import transformers

from common import (
    PRETRAINED_RECIPES,
    load_pretrained,
    make_parser,
    parse_options,
    plain_errors,
    print_outcome,
    training_arguments,
)
from labels import read_classes
from lightning_sp24 import Sparse24TrainerCallback
from lightning_sp24.data_files import DataError

Pairs = list[tuple[str, str]]

HELD_OUT_SHARE = 0.1


@plain_errors()
def read_data(options: argparse.Namespace) -> tuple[Pairs, Pairs, list[str]]:
    """The training pairs, the held-out pairs and the classes."""
    columns = options.column or "text", options.label_column
    pairs = read_classes(options.data, *columns)
    classes = sorted({label for _, label in pairs})
    if not 1 < len(classes) < len(pairs):
        raise DataError(
            f"{options.data} has {len(classes)} classes in {len(pairs)} rows. A classifier needs "
            "two or more, with several rows each. Check --label-column."
        )
    if options.validation:
        held_out = read_classes(options.validation, *columns)
        if unknown := sorted({label for _, label in held_out}.difference(classes)):
            raise DataError(f"{options.validation} has labels that --data lacks: {unknown[:10]}.")
        return pairs, held_out, classes
    random.Random(0).shuffle(pairs)  # files are often sorted by label; every seed gets this split
    split = math.ceil(len(pairs) * HELD_OUT_SHARE)
    return pairs[split:], pairs[:split], classes


def accuracy(prediction: Any) -> dict[str, float]:
    outputs = prediction.predictions
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return {"accuracy": (logits.argmax(-1) == prediction.label_ids).mean()}


def main(argv: Sequence[str] | None = None) -> None:
    defaults = {"batch_size": 32, "sequence_length": 128, "learning_rate": 2e-4}
    parser = make_parser(__doc__, PRETRAINED_RECIPES, output="runs/classifier", **defaults)
    parser.add_argument("--model", required=True, help="a hub name or a local folder")
    parser.add_argument("--label-column", default="label", help="default: %(default)s")
    options = parse_options(parser, argv)

    train, held_out, classes = read_data(options)
    print(f"{len(classes)} classes, {len(train)} rows to train on, {len(held_out)} held out")
    class_ids = {label: index for index, label in enumerate(classes)}
    model, tokenizer = load_pretrained(
        transformers.AutoModelForSequenceClassification,
        options,
        id2label=dict(enumerate(classes)),
        label2id=class_ids,
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,  # a head for another number of classes is replaced
    )
    if tokenizer.pad_token is None:  # language models often have none
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or tokenizer.decode(0)})
    model.config.pad_token_id = tokenizer.pad_token_id

    def encode(text: str, label: str) -> dict[str, Any]:
        tokens = tokenizer(text, truncation=True, max_length=options.sequence_length)
        return {**tokens, "label": class_ids[label]}

    # "all" adds attention to the MLPs. The head stays dense.
    callback = Sparse24TrainerCallback(recipe=options.recipe, layers="all", backend=options.backend)
    trainer = transformers.Trainer(
        model,
        training_arguments(options),
        train_dataset=[encode(*pair) for pair in train],
        eval_dataset=[encode(*pair) for pair in held_out],
        processing_class=tokenizer,  # pads each batch
        compute_metrics=accuracy,
        callbacks=[] if options.dense else [callback],
    )
    trainer.train()
    scores = {"after training": trainer.evaluate()["eval_accuracy"]}

    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print_outcome(callback, scores, options.output, metric="accuracy")


if __name__ == "__main__":
    main()
