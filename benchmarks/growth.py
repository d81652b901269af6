"""How the cost of amp grows with the number of tensors. Fails if any grows faster than it should.

The tensors are tiny, so that only the work for each tensor is timed.
"""

import gc
from collections.abc import Callable

import torch
from torch import nn

from apex_compat import amp
from benchmarks.loops import Recipe, our_step
from benchmarks.models import bert, stack
from benchmarks.timing import argument_parser, describe, interleave, one_thread_clock

Work = Callable[[], object]
LAYERS, WIDTH = 12, 8
#: How far beyond its ideal a factor may be. A larger model has more misses in the CPU's caches.
SLACK = 1.5


def submodule_call(times: int, device: torch.device) -> Work:
    """One layer of a model with 40 * times ** 2 parameters, after a step."""
    model, x = stack(20 * times**2, WIDTH, device), torch.randn(2, WIDTH, device=device)
    step = our_step(model, x, Recipe("SGD", clip=True), "O2")
    step()
    return lambda: [model[0](x) for _ in range(100)] and step  # the step keeps its optimizer alive


def initialize(times: int, device: torch.device) -> Work:
    """With the making of the masters, which waits for their first use."""
    models = [bert(LAYERS * times, WIDTH).to(device) for _ in range(6)]
    unused = iter([(model, torch.optim.SGD(model.parameters(), 0.1)) for model in models])

    def run() -> None:
        _, optimizer = amp.initialize(*next(unused), opt_level="O2", verbosity=0)
        next(amp.master_params(optimizer))

    return run


def step(times: int, device: torch.device) -> Work:
    model, x = bert(LAYERS * times, WIDTH).to(device), torch.randn(1, 2, WIDTH, device=device)
    run = our_step(model, x, Recipe("FusedAdam", clip=True), "O2")
    for _ in range(4):  # the first calls are watched
        run()
    return run


def _adding(groups: Callable[[nn.Module], list[list[nn.Parameter]]]) -> Callable[..., Work]:
    def prepare(times: int, device: torch.device) -> Work:
        unused = []
        for _ in range(6):
            model = bert(LAYERS * times, WIDTH).to(device)
            optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1, device=device))], 0.1)
            unused.append(amp.initialize(model, optimizer, opt_level="O2", verbosity=0))

        def run() -> None:
            model, optimizer = unused.pop()
            for params in groups(model):
                optimizer.add_param_group({"params": params})
            next(amp.master_params(optimizer))

        return run

    return prepare


#: Each with the factor that it should show.
CASES: dict[str, tuple[Callable[[int, torch.device], Work], int]] = {
    "A direct call of a submodule, 4,000 tensors over 40": (submodule_call, 1),
    "initialize, 1,920 tensors over 192": (initialize, 10),
    "A step, 1,920 tensors over 192": (step, 10),
    "add_param_group, 1,920 tensors over 192": (_adding(lambda m: [list(m.parameters())]), 10),
}


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    clock, too_fast = one_thread_clock(device), []
    print(describe(device))
    for title, (prepare, ideal) in CASES.items():
        sizes = {"small": prepare(1, device), "large": prepare(10, device)}
        times = interleave(sizes, device, rounds=5, warmup=1, clock=clock)
        factor = times.speedup("small", "large")
        print(
            f"{title}: {factor:.1f}x the time ({times.seconds('large') * 1e3:.1f} ms)", flush=True
        )
        too_fast += [title] * (factor > ideal * SLACK)
        del sizes
        gc.collect()
    if too_fast:
        raise SystemExit(f"Growing too fast: {'; '.join(too_fast)}")


if __name__ == "__main__":
    main()
