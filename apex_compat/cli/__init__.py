"""The ``apex-compat`` command. Only ``doctor``, and the program under ``run``, import torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import apex_compat

__all__ = ["main"]

_COMMANDS = {
    "run": "run a script written for apex, with no edit",
    "migrate": "rewrite source files to use apex_compat",
    "doctor": "check this machine and its kernels, or read a project",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    # `torch.distributed.launch -m apex_compat run ...` puts the script's argument before ours.
    if arguments[1:2] == ["run"] and arguments[0].startswith(("--local-rank=", "--local_rank=")):
        arguments[:2] = "run", arguments[0]
    command = _parser().parse_args(arguments[:1]).command
    return importlib.import_module(f"{__name__}.{command}").main(arguments[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-compat",
        description="Run and migrate code that was written for NVIDIA's apex.",
        epilog="`apex-compat COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=apex_compat.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
