"""Peak activation memory of a reversible network under amp, at two depths.

Only revlib's autograd_function mode frees what it recomputes. Its other modes grow with depth
without amp too, as the first rows show.
"""

import revlib
import torch
from torch import nn

from apex_compat import amp
from benchmarks.memory import peak_bytes
from benchmarks.timing import argument_parser, describe

WIDTH, LENGTH = 8, 32768  # so that the weights and their gradients are next to nothing


def peak(level: str, mode: revlib.MemoryModes, depth: int, device: torch.device) -> int:
    blocks = [nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.Tanh()) for _ in range(depth)]
    body = revlib.ReversibleSequential(*blocks, memory_mode=mode)
    model = nn.Sequential(nn.Conv1d(WIDTH, 2 * WIDTH, 1), body).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    amp.initialize(model, optimizer, level != "off", level, loss_scale=1.0, verbosity=0)
    x = torch.randn(1, WIDTH, LENGTH, device=device)

    def forward_and_backward() -> None:
        with amp.scale_loss(model(x).square().mean(), optimizer) as scaled:
            scaled.backward()

    return peak_bytes(forward_and_backward, device)


def main() -> None:
    device = argument_parser(__doc__).parse_args().device
    print(describe(device))
    for level in ("off", "O1", "O2"):
        for mode in revlib.MemoryModes:
            shallow, deep = (peak(level, mode, depth, device) for depth in (8, 64))
            print(
                f"amp {level:<4}{mode.name:<18} depth 8 {shallow / 2**20:6.1f} MiB   "
                f"depth 64 {deep / 2**20:6.1f} MiB  {deep / shallow:5.2f}x"
            )


if __name__ == "__main__":
    main()
