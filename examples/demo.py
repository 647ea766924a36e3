"""Fine-tune a small language model into 2:4 on Python's own documentation, on a GPU or a CPU.

If the pretrained model cannot be downloaded, a smaller one is trained from scratch.
"""

import argparse
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import transformers

from common import load_pretrained, make_parser, parse_options, positive_int, print_outcome
from language_modeling import make_task, make_trainer, read_corpus
from lightning_sp24 import Sparse24TrainerCallback, convert, pack_for_inference, restore
from pretrain import make_llama, train_tokenizer

PRETRAINED = "EleutherAI/pythia-14m"
SEQUENCE_LENGTH = 128
PROMPT = "The return value is"


def write_documentation(file: Path) -> None:
    """The text behind `help()`. Its topics overlap, and repeats would leak into validation."""
    paragraphs = (
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in textwrap.dedent(topic).split("\n\n")
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(dict.fromkeys(paragraphs)), encoding="utf-8")


def download_pretrained() -> str | None:
    try:
        return huggingface_hub.snapshot_download(
            PRETRAINED, allow_patterns=["*.json", "*.safetensors"]
        )
    except Exception as error:  # each kind of network failure has its own class
        print(f"{PRETRAINED} could not be downloaded ({type(error).__name__}).")
        return None


def generate_packed(folder: Path, device: torch.device) -> None:
    """The saved model is an ordinary one. Packing drops its zeros from memory."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    print(f"\n{pack_for_inference(model)}\n")
    prompt = tokenizer(PROMPT, return_tensors="pt", return_token_type_ids=False).to(device)
    (tokens,) = model.to(device).generate(**prompt, max_new_tokens=24, no_repeat_ngram_size=2)
    print(f"The packed model writes: {tokenizer.decode(tokens)!a}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", action="store_true", help="train from scratch")
    parser.add_argument("--steps", type=positive_int, default=120, help="default: %(default)s")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/demo"), help="default: %(default)s"
    )
    args = parser.parse_args(argv)

    text = args.output / "python-docs.txt"
    write_documentation(text)
    pretrained = None if args.offline else download_pretrained()
    print(f"Fine-tuning {PRETRAINED}." if pretrained else "Training a small model from scratch.")
    settings = make_parser(
        None,
        ["prune" if pretrained else "sparse"],
        model=pretrained,
        output=args.output / "model",
        steps=args.steps,
        sequence_length=SEQUENCE_LENGTH,
        learning_rate=5e-4 if pretrained else 3e-3,
    )
    options = parse_options(settings, [f"--data={text}"])
    corpus = read_corpus(options)
    if pretrained:
        model, tokenizer = load_pretrained(transformers.AutoModelForCausalLM, options)
    else:
        tokenizer = train_tokenizer(corpus.train, vocabulary=1024)
        model = make_llama(len(tokenizer), width=128, layers=3)
    task = make_task(model, tokenizer, corpus, SEQUENCE_LENGTH)
    callback = Sparse24TrainerCallback(recipe=options.recipe)
    trainer = make_trainer(task, options, [callback])

    losses = {"dense, before training": trainer.evaluate()["eval_loss"]}
    convert(model, pattern="rowwise")  # for comparison only: the callback converts by itself
    losses["2:4 by magnitude, before training"] = trainer.evaluate()["eval_loss"]
    restore(model, masked=False)
    trainer.train()
    losses["2:4, after training"] = trainer.evaluate()["eval_loss"]

    trainer.save_model()
    print_outcome(callback, losses, options.output)
    generate_packed(options.output, trainer.args.device)
    print("A model this small shows how it works, not a speed-up. For that, see `make benchmark`.")


if __name__ == "__main__":
    # With several GPUs in view the Trainer would use DataParallel, which the callback refuses.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    main()
