"""What ``apex-compat run`` costs: at start-up, and in each step of a healthy training run."""

import functools
import importlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import apex_compat
from benchmarks.timing import argument_parser, describe, interleave

CPU = torch.device("cpu")

#: Each layer makes calls that `run` rewrites or wraps.
TRAINING = """
import collections, torch
from torch import nn

def make_step(device, width):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4)).to(device)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    batch = collections.OrderedDict(x=torch.randn(width // 2, width).to(device))
    batch["mask"] = batch["x"] > 1

    def step():
        x = batch["x"]
        for layer in layers:
            x = torch.tanh(layer(x)).masked_fill(batch["mask"], 0)
            x += 1
        optimizer.zero_grad()
        x[:2].view(-1).square().mean().backward()
        optimizer.step()

    return step
"""


def start_up(folder: Path, name: str, source: str, rounds: int) -> str:
    script = folder / "script.py"
    script.write_text(source)
    commands = {"python": [script], "run": ["-m", "apex_compat", "run", script]}
    contenders = {
        key: functools.partial(
            subprocess.run, [sys.executable, *command], check=True, stderr=subprocess.DEVNULL
        )
        for key, command in commands.items()
    }
    timings = interleave(contenders, CPU, rounds=rounds, warmup=1)
    pairs = zip(timings.rounds["run"], timings.rounds["python"], strict=True)
    added = statistics.median(ours - plain for ours, plain in pairs)
    return f"{name:<44}python {timings.seconds('python'):5.2f} s   run adds {added:5.2f} s"


def load_step(folder: Path, name: str, device: torch.device, width: int) -> Callable[[], object]:
    (folder / f"{name}.py").write_text(TRAINING)
    importlib.invalidate_caches()
    return importlib.import_module(name).make_step(device, width)


def step_overhead(folder: Path, device: torch.device, width: int) -> str:
    """Each round times the rewritten step with everything installed, and the plain one without."""
    sys.path.insert(0, str(folder))
    plain = {"step": load_step(folder, "plain", device, width)}
    with apex_compat.install():
        restored = {"step": load_step(folder, "restored", device, width)}

    def seconds(installed: bool) -> float:
        apex_compat.install() if installed else apex_compat.uninstall()
        contender = restored if installed else plain
        return interleave(contender, device, rounds=1, calls=20, warmup=20).seconds("step")

    orders = [(True, False), (False, True)] * 100
    rounds = [{installed: seconds(installed) for installed in order} for order in orders]
    apex_compat.uninstall()
    slowdown = statistics.median(times[True] / times[False] for times in rounds) - 1
    base = statistics.median(times[False] for times in rounds)
    name = f"a step of four masked layers, {width} wide"
    return f"{name:<44}plain {base * 1e6:6.0f} us  run adds {slowdown:6.1%}"


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    print(describe(device))
    functions = "".join(TRAINING.replace("make_step", f"step{index}") for index in range(100))
    large = functions.replace("import collections, torch\nfrom torch import nn\n", "")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(start_up(folder, "an empty script", "", rounds=9))
        lines = large.count("\n")
        print(start_up(folder, f"{lines:,} lines with 200 places to rewrite", large, rounds=5))
        print(start_up(folder, "a script that imports torch", "import torch", rounds=5))
        for width in (8, 128):
            print(step_overhead(folder, device, width))


if __name__ == "__main__":
    main()
