"""Interleaved timing, so that drift in the machine's speed falls on every contender alike."""

import argparse
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Timings:
    """Seconds per call of each contender, one value per round."""

    rounds: Mapping[str, list[float]]

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def speedup(self, name: str, peer: str) -> float:
        """The median over rounds of the peer's time divided by this contender's."""
        pairs = zip(self.rounds[peer], self.rounds[name], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def compare(self, name: str, peer: str) -> str:
        return (
            f"{name:<30}{self.seconds(name) * 1e3:9.2f} ms   "
            f"{peer:<22}{self.seconds(peer) * 1e3:9.2f} ms  {self.speedup(name, peer):6.2f}x"
        )


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int = 15,
    calls: int = 1,
    warmup: int = 3,
) -> Timings:
    """Time ``calls`` calls of each contender in every round, in an order that rotates."""
    names = list(contenders)
    for name in names:
        _time(contenders[name], device, warmup)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_time(contenders[name], device, calls) / calls)
    return Timings(times)


def _time(function: Callable[[], object], device: torch.device, calls: int) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the ``--device`` option that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default, help="cpu or cuda")
    return parser


def describe(device: torch.device) -> str:
    """The hardware and versions that a published figure must name."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        hardware = (
            f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
            f"{torch.backends.cpu.get_cpu_capability()}"
        )
    return f"{hardware}; torch {torch.__version__}; Python {platform.python_version()}"
