"""``apex-compat migrate``: shows, checks or applies the rewrite of files and folders."""

import argparse
import difflib
import functools
import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import monotonic

from apex_compat.migrate import tree
from apex_compat.migrate.files import Note, Outcome, migrate_file
from apex_compat.migrate.write import WriteError, write_all

__all__ = ["main"]

#: Fewer files than this per process do not pay for starting it.
_FILES_PER_PROCESS = 200


def main(arguments: list[str]) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(arguments)
    for path in args.paths:
        if not path.is_file() and not path.is_dir():
            parser.error(f"{str(path)!r} is not a file or a folder")
    files, passed_over = tree.collect(args.paths)
    outcomes = list(_with_progress(_examine(files, verify=args.write), len(files)))
    changes = [outcome for outcome in outcomes if outcome.after]
    if args.write:
        try:
            write_all(changes)
        except WriteError as error:
            print(f"apex-compat migrate: {error}", file=sys.stderr)
            return 2
    _show_changes(changes, "rewrote" if args.write else "would rewrite" if args.check else None)
    _show_the_rest([*outcomes, *passed_over], len(files), args.write)
    return int(args.check and bool(changes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-compat migrate",
        description="Rewrite apex's imports, and removed Python, numpy and torch APIs, in Python "
        "files, notebooks and shell scripts. Prints a diff, and what is left to do by hand.",
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file or a folder")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="apply the changes, all or none")
    mode.add_argument("--check", action="store_true", help="exit with 1 if a file would change")
    return parser


def _examine(files: Sequence[Path], verify: bool) -> Iterator[Outcome]:
    examine = functools.partial(migrate_file, verify=verify)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    processes = min(cores, len(files) // _FILES_PER_PROCESS, 16)
    if processes < 2:
        yield from map(examine, files)
        return
    # Syntax trees are many objects with no cycles, which the collector would only scan in vain.
    with ProcessPoolExecutor(processes, initializer=gc.set_threshold, initargs=(100_000,)) as pool:
        yield from pool.map(examine, files, chunksize=50)


def _with_progress(outcomes: Iterator[Outcome], total: int) -> Iterator[Outcome]:
    """After the first second, keep a count on a terminal's last line, or add a line to a log."""
    on_terminal = sys.stderr.isatty()
    due = monotonic() + 1
    for done, outcome in enumerate(outcomes, 1):
        if monotonic() >= due:
            due = monotonic() + (0.1 if on_terminal else 5)
            end = "\r" if on_terminal else "\n"
            print(f"checked {done:,} of {total:,} files", end=end, file=sys.stderr, flush=True)
        yield outcome
    if on_terminal:
        print("\033[K", end="", file=sys.stderr)


def _show_changes(changes: Sequence[Outcome], verb: str | None) -> None:
    """Write bytes, so that the diff applies to files of any encoding and line ends."""
    try:
        sys.stdout.flush()
        for change in changes:
            name = os.fsencode(change.path)
            lines = [b"%s %s\n" % (verb.encode(), name)] if verb else _diff(change, name)
            sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # the pager was closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _diff(change: Outcome, name: bytes) -> Iterator[bytes]:
    before, after = (io.BytesIO(data).readlines() for data in (change.before, change.after))
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, name, name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _show_the_rest(outcomes: Sequence[Outcome], checked: int, written: bool) -> None:
    def show(path: Path, note: Note, prefix: str = "") -> None:
        where = f"{path}:{note.line}" if note.line else path
        print(f"{where}: {prefix}{note.message}", file=sys.stderr)

    for outcome in outcomes:
        for finding in outcome.findings:
            show(outcome.path, finding)
        if outcome.skipped:
            show(outcome.path, outcome.skipped, "skipped, ")
    changed = sum(bool(outcome.after) for outcome in outcomes)
    findings = sum(len(outcome.findings) for outcome in outcomes)
    skipped = sum(bool(outcome.skipped) for outcome in outcomes)
    print(
        f"Checked {checked:,} file{'s' * (checked != 1)}: {changed:,} "
        f"{'rewritten' if written else 'to rewrite with --write'}, {skipped:,} skipped, "
        f"{findings:,} place{'s' * (findings != 1)} to look at by hand.",
        file=sys.stderr,
    )
