"""``apex-compat doctor``: describes this machine, and proves every kernel on its devices.

Given paths, it reads those instead: see `apex_compat.cli.project`.
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apex_compat._kernels import KernelCheck

__all__ = ["main"]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="apex-compat doctor",
        description="Show versions, devices, compilers and other installs of apex. Then build "
        "every kernel, and check it on each device against its definition in plain torch. "
        "Exits with 1 if a check fails. With a PATH, read that script or project without running "
        "it, list all that has changed under it, and exit with 1 if something needs a person.",
    )
    parser.add_argument("--benchmark", action="store_true", help="also time each kernel")
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a file or a folder")
    args = parser.parse_args(arguments)
    if args.paths:
        from apex_compat.cli import project

        if args.benchmark:
            parser.error("--benchmark times kernels, and so takes no PATH")
        for path in args.paths:
            if not path.is_file() and not path.is_dir():
                parser.error(f"{str(path)!r} is not a file or a folder")
        return project.show(args.paths)
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        print(f"torch cannot be imported by {sys.executable}: {error}")
        print("Fix: install it as https://pytorch.org/get-started/locally/ says.")
        return 1
    from apex_compat._kernels import self_check
    from apex_compat.cli import machine

    devices = machine.devices()
    _show("Versions", machine.versions())
    _show("Devices", [*devices.items(), *machine.missing_gpu()])
    _show("Compilers", machine.compilers())
    _show("Other installs of apex", machine.conflicts())
    _show("Settings", machine.settings())
    failed = sum(_show_kernels(device, self_check(device), args.benchmark) for device in devices)
    if failed:
        print(f"Failed checks: {failed}. Training uses plain torch in place of those kernels.")
    else:
        print(f"Every kernel matches its definition on {', '.join(devices)}.")
    return int(bool(failed))


def _show(title: str, rows: Iterable[tuple[str, str]]) -> None:
    print(title)
    print("\n".join(f"  {name:<22} {value}" for name, value in rows) or "  none", end="\n\n")


def _show_kernels(device: str, checks: Iterable["KernelCheck"], benchmark: bool) -> int:
    """Print each result as it comes, and each problem once. Returns the number that failed."""
    print(f"Kernels on {device}", flush=True)
    problems = []
    for check in checks:
        if check.error:
            problems.append((check.error, check.fix))
            result = "FAILED"
        else:
            result = f"ok  {check.backend}"
        if benchmark and not check.error:
            ours, plain = check.time()
            result += f"{ours * 1e3:9.3f} ms, plain torch{plain * 1e3:9.3f} ms{plain / ours:7.1f}x"
        print(f"  {check.name:<30} {result}", flush=True)
    for error, fix in dict.fromkeys(problems):
        print(f"  Cause: {error}\n  Fix: {fix}")
    print()
    return len(problems)
