"""The scaled softmax against plain torch, and the memory that in-place ABN saves.

The softmax is timed forward plus backward. Its peers are Megatron's own unfused path, in fp16
throughout and with an fp32 softmax, and the faster one counts. Bytes count each tensor of each pass
once, and the bandwidth is set against that of ``a.add_(b)``.
"""

import functools

import torch
from torch import nn

from apex_compat import scaled_masked_softmax_cuda as masked
from apex_compat import scaled_upper_triang_masked_softmax_cuda as causal
from apex_compat.ops.inplace_abn import ABN, InPlaceABN
from benchmarks.memory import peak_bytes
from benchmarks.timing import argument_parser, describe, interleave

SCALE = 0.125
# Batch, heads, queries and keys.
SOFTMAX = {
    "masked": (4, 16, 512, 512),
    "masked, short": (32, 12, 128, 128),
    "masked, odd": (8, 12, 197, 197),
    "masked, long": (1, 4, 64, 32768),
    "causal": (1, 16, 1024, 1024),
}


def softmax_calls(name, shape, device):
    """Each contender, and the bytes that ours moves."""
    batch, _, queries, keys = shape
    x, grad = torch.randn(2, *shape, device=device).half()
    if name == "causal":
        x, grad = x[0], grad[0]
        mask = torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)
        forward, backward = functools.partial(causal.forward, x, SCALE), causal.backward
        moved = 3.5 * x.nbytes  # only the lower triangles are read
    else:
        lengths = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1), device=device)
        mask = (torch.arange(keys, device=device) >= lengths).repeat(1, 1, queries, 1)
        forward, backward = functools.partial(masked.forward, x, mask, SCALE), masked.backward
        moved = 5 * x.nbytes + mask.nbytes
    leaf = x.detach().requires_grad_()

    def plain(dtype):
        y = (leaf.to(dtype) * SCALE).masked_fill_(mask, -10000.0).softmax(-1).half()
        return y, torch.autograd.grad(y, leaf, grad)

    calls = {
        "ours": lambda: backward(grad, forward(), SCALE),
        "fp16": functools.partial(plain, torch.float16),
        "fp32": functools.partial(plain, torch.float32),
    }
    return calls, moved


def time_softmax(options):
    device = options.device
    a, b = (torch.ones(25_000_000, device=device) for _ in range(2))
    print(
        f"{'softmax':<38}{'ms':>7}{'fp16':>7}{'fp32':>7}{'MB':>6}{'GB/s':>6}{'share':>6}  peak MiB"
    )
    for name, shape in SOFTMAX.items():
        calls, moved = softmax_calls(name, shape, device)
        times = interleave(calls | {"add_": lambda: a.add_(b)}, device, rounds=options.rounds)
        rate, best = moved / times.seconds("ours"), 3 * a.nbytes / times.seconds("add_")
        peaks = " / ".join(f"{peak_bytes(call, device) / 2**20:.0f}" for call in calls.values())
        print(
            f"{name:<15}{shape!s:<23}{times.seconds('ours') * 1e3:7.1f}"
            f"{times.speedup('ours', 'fp16'):6.1f}x{times.speedup('ours', 'fp32'):6.1f}x"
            f"{moved / 1e6:6.0f}{rate / 1e9:6.1f}{rate / best:6.0%}  {peaks}"
        )


def saved_bytes(network, x):
    """The size of the distinct storages that a forward pass saves for backward."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = network(x)
    del output
    return sum(storages.values()) - x.nbytes


def measure_abn(options, blocks=16, channels=32):
    """ABN is torch's batch norm and an in-place leaky ReLU, the least that plain torch saves."""
    device = options.device
    print(f"{blocks} blocks of a 1x1 convolution and the layer, in activations: InPlaceABN / ABN")
    for dtype in (torch.float32, torch.float16):
        x = torch.randn(8, channels, 64, 64, device=device, dtype=dtype)
        saved, peaks, calls = [], [], {}
        for kind in (InPlaceABN, ABN):
            layers = [(nn.Conv2d(channels, channels, 1), kind(channels)) for _ in range(blocks)]
            network = nn.Sequential(*sum(layers, ())).to(device, dtype)
            saved.append(saved_bytes(network, x) / x.nbytes / blocks)
            peaks.append(peak_bytes(functools.partial(both_passes, network, x), device) / x.nbytes)
            calls[kind.__name__] = functools.partial(
                both_passes, network[1], x.detach().requires_grad_()
            )
        speed = interleave(calls, device, rounds=options.rounds).speedup("InPlaceABN", "ABN")
        print(
            f"  {dtype!s:<15}saved by a block {saved[0]:.2f} / {saved[1]:.2f}   "
            f"peak {peaks[0]:.1f} / {peaks[1]:.1f}   speed of the layer alone {speed:.2f}x"
        )


def both_passes(module, x):
    output = module(x.clone())
    sources = [*module.parameters(), *[x] * x.requires_grad]
    return torch.autograd.grad(output, sources, x.detach())


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["softmax", "abn"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe(options.device))
    if options.only != "abn":
        time_softmax(options)
    if options.only != "softmax":
        measure_abn(options)


if __name__ == "__main__":
    main()
