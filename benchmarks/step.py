"""Whole training steps against torch.amp at its best: autocast, GradScaler and fused AdamW."""

import copy
import gc
from collections.abc import Callable, Iterator

import torch
from torch import nn

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from benchmarks.timing import argument_parser, describe, interleave

Step = Callable[[], None]
PEER = "torch.amp"
LR = 1e-5
SCALE = 1024.0  # low enough that no contender skips a step


def stack(layers: int, width: int, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    blocks = (module for _ in range(layers) for module in (nn.Linear(width, width), nn.Tanh()))
    model = nn.Sequential(*blocks).to(device)
    for layer in model[::2]:  # or else gradients vanish, and denormals decide the timing
        nn.init.orthogonal_(layer.weight)
    return model


def torch_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.01, fused=True)


def fused_adam(model: nn.Module) -> torch.optim.Optimizer:
    return FusedAdam(model.parameters(), lr=LR, weight_decay=0.01)


def native_step(model: nn.Module, x: torch.Tensor, clip: bool) -> Step:
    optimizer = torch_adamw(model)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=SCALE)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            output = model(x)
        scaler.scale(output.float().square().sum()).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def our_step(
    model: nn.Module,
    x: torch.Tensor,
    level: str,
    optimizer: torch.optim.Optimizer,
    clip: bool = False,
) -> Step:
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=SCALE, verbosity=0)

    def step() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(model(x).square().sum(), optimizer) as scaled:
            scaled.backward()
        if clip:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    return step


def compare(model: nn.Module, x: torch.Tensor, calls: int, clip: bool = False) -> None:
    setups = {"O2, FusedAdam": ("O2", fused_adam), "O1, fused AdamW": ("O1", torch_adamw)}
    steps = {PEER: native_step(copy.deepcopy(model), x, clip)}
    for name, (level, make_optimizer) in setups.items():
        ours = copy.deepcopy(model)
        steps[name] = our_step(ours, x, level, make_optimizer(ours), clip)
    timings = interleave(steps, x.device, rounds=31, calls=calls)
    for name in setups:
        print(timings.compare(name, PEER))


def growth(device: torch.device) -> None:
    x = torch.randn(4, 8, device=device)
    models = {"160 tensors": stack(80, 8, device), "1,600 tensors": stack(800, 8, device)}
    steps = {name: our_step(m, x, "O2", fused_adam(m)) for name, m in models.items()}
    factor = interleave(steps, device, calls=2).speedup(*steps)
    print(f"Ten times the tensors: {factor:.1f}x the time")


def bytes_per_parameter(device: torch.device) -> None:
    """Every storage of a parameter's size that is alive between backward and step."""
    width = 301

    def storages() -> Iterator[torch.UntypedStorage]:
        for value in gc.get_objects():
            if type(value) in (torch.Tensor, nn.Parameter) and value.numel() >= width * width:
                tensors = (value, value.grad) if value.is_leaf else (value,)
                yield from (t.untyped_storage() for t in tensors if t is not None)

    def held() -> int:
        gc.collect()
        return sum({s.data_ptr(): s.nbytes() for s in storages()}.values())

    before = held()
    model = nn.Linear(width, width, bias=False, device=device)
    optimizer, x = fused_adam(model), torch.randn(1, width, device=device)
    step = our_step(model, x, "O2", optimizer, clip=True)
    for _ in range(3):
        step()
    with amp.scale_loss(model(x).square().sum(), optimizer) as scaled:
        scaled.backward()
    each = (held() - before) / width**2
    print(f"O2 with FusedAdam and clipping holds {each:.1f} bytes per parameter")


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    print(describe(device))
    print("80 x (Linear(8, 8), Tanh), batch 4: host overhead decides")
    compare(stack(80, 8, device), torch.randn(4, 8, device=device), calls=5)
    large = stack(80, 560, device)
    print("80 x (Linear(560, 560), Tanh), 25M parameters, batch 1")
    compare(large, torch.randn(1, 560, device=device), calls=1)
    # A CPU without fp16 arithmetic spends most of that step in the same products on both sides.
    print("The same with an empty batch: the casts and the update alone")
    compare(large, torch.randn(0, 560, device=device), calls=1)
    print("The same at batch 1, with gradient clipping")
    compare(large, torch.randn(1, 560, device=device), calls=1, clip=True)
    growth(device)
    bytes_per_parameter(device)
    if skipped := amp.report().skipped_steps:
        raise SystemExit(f"{skipped} steps were skipped, so these figures are void.")


if __name__ == "__main__":
    main()
