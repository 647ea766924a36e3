"""Fine-tune a small language model into 2:4 on Python's own documentation, on a GPU or a CPU.

If the pretrained model cannot be downloaded, a smaller one is trained from scratch.
"""

import argparse
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import tokenizers
import transformers

from finetune_huggingface import make_trainer
from language_modeling import load_task, parse_options, positive_int, print_outcome
from lightning_sp24 import Sparse24TrainerCallback, convert, restore

PRETRAINED = "EleutherAI/pythia-14m"
SEQUENCE_LENGTH = 128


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


def write_untrained(folder: Path, text: Path) -> str:
    """A small Llama with random weights, and a tokenizer fitted to the text."""
    encoder = tokenizers.ByteLevelBPETokenizer()
    encoder.train(str(text), vocab_size=1024, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(encoder.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=encoder.get_vocab_size(),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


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
    settings = {
        "model": pretrained or write_untrained(args.output / "untrained", text),
        "data": text,
        "output": args.output / "model",
        "steps": args.steps,
        "sequence-length": SEQUENCE_LENGTH,
        "learning-rate": 5e-4 if pretrained else 3e-3,
    }
    options = parse_options(None, [f"--{name}={value}" for name, value in settings.items()])
    task = load_task(options)
    callback = Sparse24TrainerCallback()
    trainer = make_trainer(task, options, callback)

    losses = {"dense, before training": trainer.evaluate()["eval_loss"]}
    convert(task.model)  # only to show what pruning alone does: the callback converts by itself
    losses["2:4, before training"] = trainer.evaluate()["eval_loss"]
    restore(task.model, masked=False)
    trainer.train()
    losses["2:4, after training"] = trainer.evaluate()["eval_loss"]

    trainer.save_model()
    print_outcome(callback, losses, options.output)
    print("A model this small shows how it works, not a speed-up. For that, see `make benchmark`.")


if __name__ == "__main__":
    # With several GPUs in view the Trainer would use DataParallel, which the callback refuses.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    main()
