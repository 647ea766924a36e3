"""Run another package's command so that it can load packed model folders.

  python -m lightning_sp24 run transformers serve FOLDER
  python -m lightning_sp24 run lm_eval --model hf --model_args pretrained=FOLDER --tasks piqa

It imports lightning_sp24.huggingface, and then runs the command in the same process.
"""

import argparse
import importlib.metadata
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help="a command that a Python package has installed")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own arguments")


def run(args: argparse.Namespace) -> int:
    programs = importlib.metadata.entry_points(group="console_scripts")
    if args.program not in programs.names:
        raise ValueError(f"No package here has the command {args.program}. Install it first.")
    # The processes that it spawns, such as the one that `transformers serve` loads the model in,
    # start by importing the main module.
    sys.modules["__main__"] = importlib.import_module("lightning_sp24.huggingface")
    sys.argv = [args.program, *args.arguments]
    return programs[args.program].load()() or 0
