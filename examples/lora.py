"""Train LoRA adapters on a 2:4 language model, then merge them so that it stays 2:4.

The base is a folder that one of the fine-tuning examples saved.
"""

from collections.abc import Sequence

import peft

from common import make_parser, parse_options, plain_errors, positive_int, print_outcome
from language_modeling import load_task, make_trainer
from lightning_sp24 import Sparse24TrainerCallback, merge_lora


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, ["keep"], output="runs/lora", learning_rate=1e-3)
    parser.add_argument("--model", required=True, help="a 2:4 model: a local folder or a hub name")
    parser.add_argument("--rank", type=positive_int, default=16, help="default: %(default)s")
    options = parse_options(parser, argv)
    task = load_task(options)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=options.rank, lora_alpha=options.rank, target_modules="all-linear"
    )
    model = peft.get_peft_model(task.model, config)

    # "keep" reads the masks from the base's zeros. The adapters stay dense.
    callback = Sparse24TrainerCallback(recipe=options.recipe, backend=options.backend)
    trainer = make_trainer(task._replace(model=model), options, [] if options.dense else [callback])
    losses = {"before training": trainer.evaluate()["eval_loss"]}
    with plain_errors():  # a base that is not 2:4 is refused before the first step
        trainer.train()
    losses["after training"] = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(options.output / "adapters"))

    # The part of the update that falls on zeros is dropped, so the result is evaluated again.
    merged = make_trainer(task._replace(model=merge_lora(model).model), options, callbacks=[])
    losses["after merging"] = merged.evaluate()["eval_loss"]
    merged.save_model()
    if merged.is_world_process_zero():
        print_outcome(callback, losses, options.output)


if __name__ == "__main__":
    main()
