"""Training steps against torch.amp with the same optimizer. Fails if a row misses its target.

On a GPU the host often decides a step's time. The virtual GPU measures that part alone:

    VGPU_INSTANT=1 python -m tests.virtual_gpu -m benchmarks.step
"""

import copy
import gc
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from apex_compat import amp
from benchmarks import work
from benchmarks.loops import SCALE, Recipe, bare_step, our_step, peer_step
from benchmarks.models import MODELS, stack
from benchmarks.timing import argument_parser, describe, interleave, is_host_only, one_thread_clock

#: 25M parameters and an empty batch, which leaves only the casts and the update.
UPDATE = "Update alone"
#: How many more launches than torch.amp's a step may take.
SPARE_LAUNCHES = 2


class Row(NamedTuple):
    """The targets are speeds over torch.amp. A real GPU has none, since none has been measured."""

    model: str
    recipe: Recipe
    level: str
    on_host: float | None
    on_cpu: float


ROWS = [
    Row("ResNet-50", Recipe("SGD", clip=False), "O1", 0.97, 0.95),
    Row("ResNet-50", Recipe("SGD", clip=False), "O2", 1.05, 1.0),
    Row("BERT-shaped", Recipe("AdamW", clip=True), "O1", 0.97, 0.95),
    Row("BERT-shaped", Recipe("AdamW", clip=True), "O2", 1.15, 1.08),
    Row("BERT-shaped", Recipe("FusedAdam", clip=True), "O2", 1.15, 1.15),
    Row(UPDATE, Recipe("FusedAdam", clip=True), "O2", None, 1.15),
    Row(UPDATE, Recipe("FusedAdam", False, materialize_master_grads=False), "O2", None, 1.5),
]


def model_and_batch(name: str, device: torch.device) -> tuple[nn.Module, torch.Tensor]:
    if name == UPDATE:
        return stack(80, 560, device), torch.empty(0, 560, device=device)
    torch.manual_seed(0)
    make, shape = MODELS[name]
    return make().to(device), torch.randn(shape).to(device)


def measure(row: Row, device: torch.device, rounds: int) -> bool:
    """Print one row, and say whether it holds."""
    model, x = model_and_batch(row.model, device)
    peer, scaler = peer_step(copy.deepcopy(model), x, row.recipe)
    steps = {"peer": peer, "ours": our_step(copy.deepcopy(model), x, row.recipe, row.level)}
    if row.level == "O2" and row.model != UPDATE:
        steps["limit"] = bare_step(model, x, row.recipe)
    times = interleave(steps, device, rounds=rounds, warmup=5, clock=one_thread_clock(device))
    if not is_host_only(device) and (amp.report().skipped_steps or scaler.get_scale() < SCALE):
        raise SystemExit("Steps were skipped, so these figures are void.")
    speed = times.speedup("ours", "peer")
    target = row.on_host if is_host_only(device) else row.on_cpu if device.type == "cpu" else None
    notes = [f"target {target}"] * (target is not None)
    notes += [f"limit {times.speedup('limit', 'peer'):.2f}"] if "limit" in steps else []
    print(
        f"{row.model}, {row.recipe}, {row.level}: {speed:.2f}x ({', '.join(notes) or 'no target'})"
    )
    pair = (steps["ours"], peer)
    facts = {"ms": [round(times.seconds(name) * 1e3, 1) for name in ("ours", "peer")]}
    holds = target is None or speed >= target
    if device.type == "cuda":
        ours, theirs = map(work.requests, pair)
        facts |= {"launches": [ours.launches, theirs.launches], "waits": [ours.waits, theirs.waits]}
        holds &= ours.launches <= theirs.launches + SPARE_LAUNCHES and ours.waits <= theirs.waits
    facts["MB moved"] = [round(work.bytes_moved(step) / 1e6) for step in pair]
    print("   ", "; ".join(f"{what} {a} against {b}" for what, (a, b) in facts.items()), flush=True)
    return holds


def bytes_per_parameter(device: torch.device) -> float:
    """Every storage of a parameter's size that is alive as the optimizer steps."""
    width = 301

    def storages() -> Iterator[torch.UntypedStorage]:
        for value in gc.get_objects():
            if type(value) in (torch.Tensor, nn.Parameter) and value.numel() == width * width:
                tensors = (value, value.grad) if value.is_leaf else (value,)
                yield from (t.untyped_storage() for t in tensors if t is not None)

    model = nn.Linear(width, width, bias=False, device=device)
    optimizer = Recipe("FusedAdam", clip=False).build(model.parameters(), ours=True)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=SCALE, verbosity=0)
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        loss = model(torch.randn(1, width, device=device)).square().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    gc.collect()
    return sum({s.data_ptr(): s.nbytes() for s in storages()}.values()) / width**2


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=61, help="a CPU's ResNet takes a tenth")
    parser.add_argument("--only", default="", help="the start of a model's name")
    options = parser.parse_args()
    device, short = options.device, []
    one_thread_clock(device)
    print(describe(device))
    for row in ROWS:
        if not row.model.startswith(options.only) or (is_host_only(device) and not row.on_host):
            continue
        slow = device.type == "cpu" and row.model == "ResNet-50"  # seconds a step, in fp16
        if not measure(row, device, max(options.rounds // 10, 1) if slow else options.rounds):
            short.append(f"{row.model}, {row.recipe}, {row.level}")
        gc.collect()
    print(f"O2 with FusedAdam holds {bytes_per_parameter(device):.1f} bytes per parameter")
    if short:
        raise SystemExit(f"Short of their target: {'; '.join(short)}")


if __name__ == "__main__":
    main()
