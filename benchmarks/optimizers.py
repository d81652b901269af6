"""The fused optimizers against torch's, in fp32, on large tensors and on tiny ones."""

import functools
from collections.abc import Callable, Iterable

import torch

from apex_compat import optimizers

from .timing import argument_parser, describe, interleave, one_thread_clock

MODELS = {
    "25M parameters in 160 tensors": [(559, 559), (559,)] * 80,
    "5,760 parameters in 160 tensors": [(8, 8), (8,)] * 80,
}


class ForeachLamb(torch.optim.Optimizer):
    """LAMB as fast as torch's multi-tensor functions allow, with no host read."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        super().__init__(params, {})
        self.params = self.param_groups[0]["params"]
        self.m, self.v = ([torch.zeros_like(p) for p in self.params] for _ in range(2))
        self.count = 0

    @torch.no_grad()
    def step(self) -> None:
        self.count += 1
        grads = [param.grad for param in self.params]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        torch._foreach_div_(grads, norm.clamp(min=1.0))
        torch._foreach_lerp_(self.m, grads, 0.1)
        torch._foreach_mul_(self.v, 0.999)
        torch._foreach_addcmul_(self.v, grads, grads, 0.001)
        # The gradients' memory holds the updates, as in FusedLAMB, so nothing is allocated.
        torch._foreach_copy_(grads, self.v)
        torch._foreach_sqrt_(grads)
        root = (1 - 0.999**self.count) ** 0.5
        torch._foreach_add_(grads, 1e-6 * root)
        torch._foreach_reciprocal_(grads)
        torch._foreach_mul_(grads, self.m)
        torch._foreach_mul_(grads, root / (1 - 0.9**self.count))
        torch._foreach_add_(grads, self.params, alpha=0.01)
        of_p, of_u = (torch.stack(torch._foreach_norm(xs)) for xs in (self.params, grads))
        rates = -1e-3 * torch.where((of_p != 0) & (of_u != 0), of_p / of_u, 1.0)
        torch._foreach_addcmul_(self.params, grads, list(rates))


PAIRS = {
    ("FusedAdam", "AdamW(fused=True)"): (
        functools.partial(optimizers.FusedAdam, weight_decay=0.01),
        functools.partial(torch.optim.AdamW, fused=True),
    ),
    ("FusedSGD", "SGD(fused=True)"): (
        functools.partial(optimizers.FusedSGD, lr=1e-3, momentum=0.9),
        functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9, fused=True),
    ),
    ("FusedAdagrad", "Adagrad(fused=True)"): (
        optimizers.FusedAdagrad,
        functools.partial(torch.optim.Adagrad, fused=True),
    ),
    ("FusedLAMB", "LAMB on _foreach"): (optimizers.FusedLAMB, ForeachLamb),
}


def stepper(build: Callable, shapes: list[tuple[int, ...]], device: torch.device) -> Callable:
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    step = build(params).step
    step()
    return step


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    clock = one_thread_clock(device)
    print(describe(device))
    for title, shapes in MODELS.items():
        print(f"\n{title}")
        for (name, peer), (ours, theirs) in PAIRS.items():
            try:
                contenders = {peer: stepper(theirs, shapes, device)}
            except RuntimeError as error:  # not every torch has a fused Adagrad for CUDA
                print(f"{name:<30}has no peer here: {error}")
                continue
            contenders[name] = stepper(ours, shapes, device)
            print(interleave(contenders, device, rounds=21, clock=clock).compare(name, peer))


if __name__ == "__main__":
    main()
