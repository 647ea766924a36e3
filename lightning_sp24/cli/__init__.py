"""The command line. Each public module of this package is a command.

A command has `add_arguments(parser)` and `run(args) -> int`, and its docstring is its help. An
OSError or ValueError that it raises is the user's to fix, and is shown without a traceback.
"""

import argparse
import sys
from collections.abc import Sequence

from lightning_sp24.cli import estimate, info, inspect, prune, run
from lightning_sp24.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m lightning_sp24", description="Tools for training with 2:4 sparsity."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (estimate, info, inspect, prune, run):
        description = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=description.partition("\n\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
