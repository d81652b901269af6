"""Each list kernel's bytes moved, its share of the memory bandwidth, and its growth with size.

Bytes count each read and each write once. The bandwidth is that of ``a.add_(b)`` on fp32 tensors
of the same total size, measured in the same rounds. A CPU also reads the memory that a kernel only
writes, so kernels with such outputs cannot reach 100% there.
"""

import functools
from collections.abc import Callable

import torch

from apex_compat._kernels import backend_name, step, updates, vectors
from apex_compat._kernels.lists import ListKernel

from .timing import argument_parser, describe, interleave, one_thread_clock

H, F = torch.float16, torch.float32
TENSORS = 160

#: The dtype of each slot as O2 uses it. A number stands for the list in that earlier slot.
CASES = {
    step.UNSCALE: [H, None, F],
    step.CHECK_FINITE: [F],
    step.COPY: [F, H],
    step.ROUND: [H, F],
    step.FINGERPRINT: [H],
    step.ADOPT_EDITS: [H, F],
    updates.ADAM: [F, F, F, F, H, None],
    updates.SGD: [F, F, F, H],
    updates.ADAGRAD: [F, F, F, H],
    updates.NOVOGRAD: [F, F, F, H],
    updates.LAMB_DIRECTION: [F, F, F, F, 0],
    updates.LAMB_APPLY: [F, F, H],
    vectors.SUM_SQUARES: [F],
    vectors.MAX_NORM: [F],
    vectors.AXPBY: [H, F, 1],
    vectors.TRUST_RATIO: [F, F],
}


def runner(
    kernel: ListKernel, tensors: int, size: int, device: torch.device
) -> tuple[Callable, int]:
    """A call of the kernel, and the bytes that it moves."""
    columns: list = []
    for kind in CASES[kernel]:
        if isinstance(kind, torch.dtype):
            columns.append([torch.ones(size, dtype=kind, device=device) for _ in range(tensors)])
        else:
            columns.append(None if kind is None else columns[kind])
    args = kernel.rule.example(tensors, device)
    if kernel is step.ADOPT_EDITS:
        args["now"] = ~args["before"]
    if kernel is vectors.TRUST_RATIO:  # a norm of zero would have its row passed over
        args["norms"] = args["norms"] + 1
    accessed = (columns[slot] or [] for slot in kernel.rule.reads + kernel.rule.writes)
    moved = sum(tensor.nbytes for column in accessed for tensor in column)
    return functools.partial(kernel.apply, *columns, **args), moved


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--elements", type=int, default=25_000_000, help="in all tensors of a list")
    options = parser.parse_args()
    device, size = options.device, options.elements // TENSORS
    clock = one_thread_clock(device)
    print(f"{describe(device)}; {backend_name(device)}")
    print(f"{TENSORS} tensors of {size:,} elements. Growth is the time over that of a tenth of")
    print("the size, and the time of 1,600 tensors of 64 elements over that of 160.\n")
    print(
        f"{'kernel':<16}{'MB':>6}{'ms':>8}{'GB/s':>8}{'add_':>8}{'share':>7}{'size':>8}{'count':>8}"
    )
    a, b = (torch.ones(size * TENSORS, device=device) for _ in range(2))
    for kernel in CASES:
        full, moved = runner(kernel, TENSORS, size, device)
        contenders = {
            "full": full,
            "add_": functools.partial(a.add_, b),
            "tenth": runner(kernel, TENSORS, size // 10, device)[0],
            "many": runner(kernel, 10 * TENSORS, 64, device)[0],
            "few": runner(kernel, TENSORS, 64, device)[0],
        }
        times = interleave(contenders, device, rounds=11, warmup=1, clock=clock)
        rate, peak = moved / times.seconds("full"), 3 * a.nbytes / times.seconds("add_")
        print(
            f"{kernel.name:<16}{moved / 1e6:6.0f}{times.seconds('full') * 1e3:8.2f}"
            f"{rate / 1e9:8.1f}{peak / 1e9:8.1f}{rate / peak:7.0%}"
            f"{times.speedup('tenth', 'full'):7.1f}x{times.speedup('few', 'many'):7.1f}x"
        )


if __name__ == "__main__":
    main()
