"""``apex-compat run``: Python's own command line, with ``apex`` served by this package."""

import argparse
import os
import re
import runpy
import shutil
import signal
import sys
import zipfile
from typing import NoReturn

from apex_compat._legacy import script, session
from apex_compat._legacy.hooks import Hooks

__all__ = ["main"]

_PROGRAM_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".sh", ".zip")
#: Python's own options, except -E, -I and -S, with which it would not install us.
_PYTHON_OPTION = re.compile(r"-[bBOqsuv]*([bBOqsuv]$|[cmWX])")


def main(arguments: list[str]) -> int:
    parser = _parser()
    own, program = _split(arguments)
    args = parser.parse_args(own)
    if not program:
        parser.error("name a script, or a module after -m")
    try:
        options = session.Options.checked(
            not args.no_restore,
            args.trust_checkpoints,
            args.bf16,
            args.report,
            not args.no_protect,
            args.trust,
            args.as_torch,
        )
    except ValueError as error:
        parser.error(str(error))
    target, *rest = program
    if args.local_rank is not None:
        rest.insert(0, f"--local-rank={args.local_rank}")
    if args.module:
        return _run_module(target, rest, options)
    if target.endswith(".sh"):
        parser.error(f"{target} is a shell script: use `apex-compat run bash {target}`")
    if target.endswith(".ipynb"):
        parser.error(f"{target} is a notebook: call apex_compat.install() in its first cell")
    if _is_command(target):
        _run_command(target, rest, options)
    if not os.path.exists(target):
        parser.error(f"can't open file {os.path.abspath(target)!r}: no such file or command")
    _run_path(target, rest, options)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-compat run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [arguments]",
        description="Run code that was written for apex, with no edit. Child processes inherit "
        "everything, so the program may be a launcher such as torchrun.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    add("--bf16", action="store_true", help="train in bfloat16: O1 becomes O4, and O2 becomes O5")
    add(
        "--report",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="print amp.report() at exit, and save it to FILE as HTML",
    )
    add(
        "--trust-checkpoints",
        action="store_true",
        help="let torch.load unpickle anything, so that a checkpoint can run arbitrary code",
    )
    add(
        "--trust",
        action="append",
        default=[],
        metavar="PATH",
        help="the same for one file or folder. It may be repeated",
    )
    add(
        "--as-torch",
        metavar="VERSION",
        help="give your own files the values of that release, such as a truncating / on integers",
    )
    add(
        "--no-restore",
        action="store_true",
        help="do not bring back removed Python, numpy and torch APIs",
    )
    add(
        "--no-protect",
        action="store_true",
        help="do not give the script's own torch.autocast replay and repair",
    )
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # a launcher's, for the script
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own. As with Python, the program ends ours."""
    for index, argument in enumerate(arguments):
        before = arguments[:index]
        if argument == "--":
            return before, arguments[index + 1 :]
        if argument.startswith("-m"):
            module = [argument[2:]] if argument[2:] else []
            return [*before, "-m"], [*module, *arguments[index + 1 :]]
        if _PYTHON_OPTION.match(argument):
            return before, [sys.executable, *arguments[index:]]
        is_report = before[-1:] == ["--report"] and not _looks_like_a_program(argument)
        is_value = is_report or before[-1:] in (["--trust"], ["--as-torch"])
        if not argument.startswith("-") and not is_value:
            return before, arguments[index:]
    return arguments, []


def _looks_like_a_program(argument: str) -> bool:
    if suffix := os.path.splitext(argument)[1]:
        return suffix in _PROGRAM_SUFFIXES or bool(shutil.which(argument))
    return os.path.exists(argument) or bool(shutil.which(argument))


def _is_command(target: str) -> bool:
    """Whether this is an executable that is not a Python script at that path."""
    if not os.path.isfile(target):
        return bool(shutil.which(target)) and not os.path.exists(target)
    if target.endswith((".py", ".pyc", ".pyw")) or not os.access(target, os.X_OK):
        return False
    with open(target, "rb") as file:
        start = file.readline(200)
    return start.startswith(b"\x7fELF") or (start.startswith(b"#!") and b"python" not in start)


def _begin(argv: list[str], first_on_path: str | None, options: session.Options) -> session.Session:
    sys.argv[:] = argv
    # Our own modules load first, before the user's folder can hide a part of the standard library.
    started = session.impose(options)
    script.replace_first_on_path(first_on_path)
    return started


def _run_path(path: str, arguments: list[str], options: session.Options) -> None:
    if os.path.isdir(path) or path.endswith(".pyc") or _is_archive(path):
        _begin([path, *arguments], None, options)
        script.execute(lambda: runpy.run_path(path, run_name="__main__"))
        return
    started = _begin([path, *arguments], os.path.dirname(os.path.realpath(path)), options)
    path, code = os.path.join(os.getcwd(), path), None
    if options.restore and os.path.isfile(path):
        from apex_compat._legacy import user_source

        code = user_source.compile_file(path, started.notices)
    script.execute_file(code, path, script.new_main())


def _is_archive(path: str) -> bool:
    return not path.endswith(".py") and os.path.isfile(path) and zipfile.is_zipfile(path)


def _run_module(name: str, arguments: list[str], options: session.Options) -> int:
    _begin(["-m", *arguments], os.getcwd(), options)
    script.execute(lambda: script.run_module(name))
    return 0


def _run_command(command: str, arguments: list[str], options: session.Options) -> NoReturn:
    """Become the command. Each Python that it starts installs itself from the environment."""
    session.export(Hooks(), options, shared_folder=None)
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and exec would pass that on
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execv(shutil.which(command) or command, [command, *arguments])
