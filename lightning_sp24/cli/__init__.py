"""The command line. Each public module of this package is one command.

A command has `add_arguments(parser)` and `run(args) -> int`, and its docstring is its help. An
OSError or ValueError that it raises is the user's to fix, and is shown without a traceback.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from lightning_sp24.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m lightning_sp24", description="Tools for training with 2:4 sparsity."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            description = module.__doc__ or ""
            command = commands.add_parser(
                found.name,
                help=description.partition("\n\n")[0].replace("%", "%%"),
                description=description,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
