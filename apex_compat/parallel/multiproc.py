"""usage: python -m apex_compat.parallel.multiproc script.py [--world-size N] [args]

Starts the script N times, by default once for each GPU, with --rank and --world-size among its
arguments. Rank 0 prints to the terminal, and rank i to GPU_<i>.log. If a rank fails, the others
are ended and its exit status becomes the launcher's.
"""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import torch

__all__ = ["main"]

_POLL_SECONDS = 0.05
#: How long ranks may take to obey SIGTERM before they are killed.
_GRACE_SECONDS = 5.0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the ranks to their end, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    given = _option(arguments, "--world-size")
    if given is None and not torch.cuda.device_count():
        return _fail("there is no GPU to count. Pass --world-size N after the script.", 2)
    size = str(torch.cuda.device_count()) if given is None else given
    if not size.isdecimal() or int(size) < 1:
        return _fail(f"--world-size must be a positive integer, got {size!r}.", 2)
    arguments = _with_option(arguments, "--world-size", size)

    ranks: list[subprocess.Popen[bytes]] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for rank in range(int(size)):
            ranks.append(_start(_with_option(arguments, "--rank", str(rank)), rank))
        return _wait(ranks)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        _end(ranks)
        signal.signal(signal.SIGTERM, previous)


def _option(arguments: list[str], name: str) -> str | None:
    """The value of ``name value`` or ``name=value``. As in argparse, the last one counts."""
    value = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if argument == name:
            value = following
        elif argument.startswith(f"{name}="):
            value = argument.partition("=")[2]
    return value


def _with_option(arguments: list[str], name: str, value: str) -> list[str]:
    if _option(arguments, name) is None:
        return [*arguments, name, value]
    changed = list(arguments)
    for index, argument in enumerate(arguments):
        if argument == name:
            changed[index + 1 : index + 2] = [value]
        elif argument.startswith(f"{name}="):
            changed[index] = f"{name}={value}"
    return changed


def _start(arguments: list[str], rank: int) -> subprocess.Popen[bytes]:
    print(arguments, flush=True)
    with open(f"GPU_{rank}.log", "wb") if rank else contextlib.nullcontext() as log:
        return subprocess.Popen([sys.executable, *arguments], stdout=log)


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status:
                cause = f"exited with status {status}" if status > 0 else f"got signal {-status}"
                code = status if status > 0 else 128 - status
                return _fail(f"rank {rank} {cause}. Ending the other ranks.", code)
        if None not in statuses:
            return 0
        time.sleep(_POLL_SECONDS)


def _end(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _fail(message: str, status: int) -> int:
    print(f"multiproc: {message}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
