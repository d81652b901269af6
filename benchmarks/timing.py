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

from tests import virtual_gpu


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
    clock: Callable[[], float] = time.perf_counter,
) -> Timings:
    """Time ``calls`` calls of each contender in every round, in an order that rotates."""
    names = list(contenders)
    for name in names:
        _time(contenders[name], device, warmup, clock)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_time(contenders[name], device, calls, clock) / calls)
    return Timings(times)


def _time(
    function: Callable[[], object], device: torch.device, calls: int, clock: Callable[[], float]
) -> float:
    _wait_for(device)
    start = clock()
    for _ in range(calls):
        function()
    _wait_for(device)
    return clock() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_host_only(device: torch.device) -> bool:
    """Whether the device is the virtual GPU, on which kernels take no time."""
    if device.type == "cuda" and virtual_gpu.ACTIVE and not virtual_gpu.INSTANT:
        raise SystemExit("Set VGPU_INSTANT=1, or the virtual GPU's own work would be timed.")
    return device.type == "cuda" and virtual_gpu.ACTIVE


def one_thread_clock(device: torch.device) -> Callable[[], float]:
    """Limit torch to one thread, and give the best clock for that.

    Where the host does all the work, that is the process's CPU time, which leaves out the load of
    other processes. On a real GPU it is the wall clock.
    """
    torch.set_num_threads(1)
    return time.process_time if device.type == "cpu" or is_host_only(device) else time.perf_counter


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the ``--device`` option that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default, help="cpu or cuda")
    return parser


def describe(device: torch.device) -> str:
    """The hardware and versions that a published figure must name."""
    if device.type == "cuda" and not virtual_gpu.ACTIVE:
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        hardware = (
            f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
            f"{torch.backends.cpu.get_cpu_capability()}"
        )
    if device.type == "cuda" and virtual_gpu.ACTIVE:
        hardware = f"Host time on the virtual GPU, no real GPU; {hardware}"
    return f"{hardware}; torch {torch.__version__}; Python {platform.python_version()}"
