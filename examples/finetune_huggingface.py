"""Fine-tune a causal language model into 2:4, using the HuggingFace Trainer."""

from collections.abc import Sequence

from common import PRETRAINED_RECIPES, make_parser, parse_options, print_outcome
from language_modeling import load_task, make_trainer
from lightning_sp24 import Sparse24TrainerCallback


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, PRETRAINED_RECIPES)
    parser.add_argument("--model", required=True, help="a hub name or a local folder")
    options = parse_options(parser, argv)
    task = load_task(options)

    # The callback is the only change that sparsity needs.
    callback = Sparse24TrainerCallback(recipe=options.recipe, backend=options.backend)
    trainer = make_trainer(task, options, callbacks=[] if options.dense else [callback])
    losses = {"before training": trainer.evaluate()["eval_loss"]}
    trainer.train()
    losses["after training"] = trainer.evaluate()["eval_loss"]

    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print_outcome(callback, losses, options.output)


if __name__ == "__main__":
    main()
