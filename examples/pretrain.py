"""Train a tokenizer and a small Llama from scratch on your text, with 2:4 sparsity.

The recipe "speedup" ends with an ordinary dense model, and "sparse" with a 2:4 one.
"""

from collections.abc import Sequence
from typing import Any

import tokenizers
import transformers

from common import make_parser, parse_options, positive_int, print_outcome
from language_modeling import make_task, make_trainer, read_corpus
from lightning_sp24 import Sparse24TrainerCallback

HEAD_WIDTH = 64


def train_tokenizer(texts: list[str], vocabulary: int) -> Any:
    encoder = tokenizers.ByteLevelBPETokenizer()
    encoder.train_from_iterator(texts, vocab_size=vocabulary, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(encoder.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def make_llama(vocabulary: int, width: int, layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_WIDTH,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(
        __doc__, ("speedup", "sparse"), output="runs/pretrained", batch_size=32, learning_rate=1e-3
    )
    for name, size in {"--vocabulary": 8192, "--width": 512, "--layers": 6}.items():
        parser.add_argument(name, type=positive_int, default=size, help="default: %(default)s")
    options = parse_options(parser, argv)
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, the width of an attention head")

    corpus = read_corpus(options)
    tokenizer = train_tokenizer(corpus.train, options.vocabulary)
    model = make_llama(len(tokenizer), options.width, options.layers)
    task = make_task(model, tokenizer, corpus, options.sequence_length)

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
