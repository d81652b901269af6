"""Forward plus backward of deformable and depthwise convolution in fp16, against the best peers.

The peers are torchvision's ``deform_conv2d`` and ``F.conv3d``. They run in fp32 on a CPU, where
that is their fastest dtype, and on a GPU in fp16 as well. ``--kernels`` times each kernel alone.
Its bytes count each tensor once, and its bandwidth is set against that of ``a.add_(b)``.
"""

import functools

import torch
import torch.nn.functional as F
from torchvision.ops import deform_conv2d

from apex_compat import ops
from apex_compat._kernels.deform import launch as deform
from apex_compat._kernels.deform.definition import Samples
from apex_compat._kernels.depthwise import launch as depthwise
from apex_compat._kernels.windows import Window
from benchmarks.memory import peak_bytes
from benchmarks.timing import argument_parser, describe, interleave

# Channels in and out, and the side of the map. The CenterNet layers are DLA-34's at 512x512.
DCN = {
    "headline": (64, 64, 64),
    "CenterNet 512>256": (512, 256, 16),
    "CenterNet 256>128": (256, 128, 32),
    "CenterNet 128>64": (128, 64, 64),
    "CenterNet 64>64": (64, 64, 128),
}
# As DCN, then weight groups, deformable groups, and whether there is a mask. The ResNet layers are
# those of Mask R-CNN's backbones on a 512x512 image.
DEFORM = {
    "no mask": (64, 64, 64, 1, 1, False),
    "4 groups": (64, 64, 64, 4, 1, True),
    "4 groups, no mask": (64, 64, 64, 4, 1, False),
    "8 and 8 groups": (64, 64, 64, 8, 8, True),
    "16 and 16 groups": (64, 64, 64, 16, 16, True),
    "ResNet res3": (128, 128, 64, 1, 1, False),
    "ResNeXt 32x4d res3": (256, 256, 64, 32, 1, False),
    "ResNeXt 32x8d res4": (1024, 1024, 32, 32, 1, False),
    "4 channels a group": (64, 64, 64, 16, 1, False),
    "1 channel a group": (64, 64, 64, 64, 1, False),
}
# Channels, input size, kernel and stride. The X3D layers are X3D-M's, on 16 frames of 224x224.
CUBE = (3, 3, 3)
DEPTHWISE = {
    "headline": (54, (8, 28, 28), CUBE, 1),
    "X3D stem": (24, (16, 112, 112), (5, 1, 1), 1),
    "X3D res2": (54, (16, 56, 56), CUBE, 1),
    "X3D res3, strided": (108, (16, 56, 56), CUBE, (1, 2, 2)),
    "X3D res4": (216, (16, 14, 14), CUBE, 1),
    "X3D res5": (432, (16, 7, 7), CUBE, 1),
}


def dcn_case(batch, channels, outputs, side):
    """Tensors, our function of them, and the peer's."""
    tensors = [
        torch.randn(batch, channels, side, side),
        2 * torch.randn(batch, 18, side, side),
        torch.rand(batch, 9, side, side),
        torch.randn(outputs, channels, 3, 3) / (9 * channels) ** 0.5,
        torch.randn(outputs),
    ]
    return (
        tensors,
        lambda *tensors: ops.dcn_v2_conv(*tensors, 1, 1, 1, 1),
        lambda x, offset, mask, *filters: deform_conv2d(x, offset, *filters, padding=1, mask=mask),
    )


def deform_case(batch, channels, outputs, side, groups, deformable_groups, masked):
    per_group, taps = channels // groups, 9 * deformable_groups
    tensors = [
        torch.randn(batch, channels, side, side),
        2 * torch.randn(batch, 2 * taps, side, side),
        torch.randn(outputs, per_group, 3, 3) / (9 * per_group) ** 0.5,
        *[torch.rand(batch, taps, side, side)] * masked,
    ]

    def through(function):
        return lambda x, offset, weight, mask=None: function(
            x, offset, weight, padding=1, mask=mask
        )

    return tensors, through(ops.deform_conv2d), through(deform_conv2d)


def depthwise_case(batch, channels, size, kernel, stride):
    weight, bias = torch.randn(channels, 1, *kernel) / 5, torch.randn(channels)
    options = {"stride": stride, "padding": [k // 2 for k in kernel], "groups": channels}
    return (
        [torch.randn(batch, channels, *size), weight, bias],
        functools.partial(ops.depthwise_conv3d, **options),
        functools.partial(F.conv3d, **options),
    )


def training_call(function, tensors, dtype, options):
    tensors = [tensor.to(options.device, dtype) for tensor in tensors]
    if options.channels_last:
        tensors[0] = tensors[0].movedim(1, -1).contiguous().movedim(-1, 1)
    grad = torch.randn_like(function(*tensors)) / 64
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    return lambda: torch.autograd.grad(function(*tensors), tensors, grad)


def compare(name, case, options):
    tensors, ours, peer = case
    device = options.device
    calls = {
        "ours": training_call(ours, tensors, torch.float16, options),
        "fp32": training_call(peer, tensors, torch.float32, options),
    }
    if device.type == "cuda":
        calls["fp16"] = training_call(peer, tensors, torch.float16, options)
    repeats = 10 if device.type == "cuda" else 1
    times = interleave(calls, device, rounds=options.rounds, calls=repeats, warmup=1)
    peaks = {label: peak_bytes(call, device) / 2**20 for label, call in calls.items()}
    for label in list(calls)[1:]:
        print(
            f"  {name:<20}{times.seconds('ours') * 1e3:8.2f} ms {peaks['ours']:6.1f} MiB   "
            f"peer in {label}{times.seconds(label) * 1e3:9.2f} ms {peaks[label]:6.1f} MiB"
            f"{times.speedup('ours', label):7.1f}x"
        )


def kernel_calls(batch, device):
    """For each kernel: its arguments, and the tensors that it reads and that it writes."""
    x, offset, mask, *_ = (t.to(device).half() for t in dcn_case(batch, *DCN["headline"])[0])
    samples = Samples.of(x, offset, mask, Window((3, 3), (1, 1), (1, 1), (1, 1)))
    columns = x.new_ones(len(samples.mask), 9 * x.size(1), dtype=deform.column_dtype(x))
    d_image = samples.mask.new_zeros(samples.image.shape)
    slopes = [torch.empty_like(samples.offset), torch.empty_like(samples.mask)]
    clip, weight, bias = (
        t.to(device).half() for t in depthwise_case(batch, *DEPTHWISE["headline"])[0]
    )
    grad, cube = torch.randn_like(clip), Window(CUBE, (1, 1, 1), (1, 1, 1), (1, 1, 1))
    return {
        deform.SAMPLE: ((samples, columns), [*samples[:3], columns]),
        deform.DIFFERENTIATE: (
            (samples, columns, *slopes),
            [*samples[:3], *[columns] * 2, *slopes],
        ),
        deform.SCATTER: (
            (samples, columns, d_image, False),
            [*samples[1:3], columns, *[d_image] * 2],
        ),
        depthwise.CONVOLVE: ((clip, weight, bias, cube), [clip, grad]),
        depthwise.INPUT_GRADIENT: ((grad, clip, weight, cube), [grad, clip]),
        depthwise.FILTER_GRADIENTS: ((grad, clip, cube), [grad, clip]),
    }


def time_kernels(options):
    device, batch = options.device, options.batch
    print(f"The headline shapes at batch {10 * batch}. Growth is the time over that at {batch}.")
    print(f"{'kernel':<28}{'MB':>6}{'ms':>8}{'GB/s':>8}{'add_':>8}{'share':>7}{'growth':>8}")
    a, b = (torch.ones(25_000_000, device=device) for _ in range(2))
    small = kernel_calls(batch, device)
    for kernel, (args, tensors) in kernel_calls(10 * batch, device).items():
        contenders = {
            "full": functools.partial(kernel, a.device, *args),
            "tenth": functools.partial(kernel, a.device, *small[kernel][0]),
            "add_": functools.partial(a.add_, b),
        }
        times = interleave(contenders, device, rounds=options.rounds, warmup=1)
        moved = sum(tensor.nbytes for tensor in tensors)
        rate, peak = moved / times.seconds("full"), 3 * a.nbytes / times.seconds("add_")
        print(
            f"{kernel.name:<28}{moved / 1e6:6.0f}{times.seconds('full') * 1e3:8.2f}"
            f"{rate / 1e9:8.1f}{peak / 1e9:8.1f}{rate / peak:7.0%}"
            f"{times.speedup('tenth', 'full'):7.1f}x"
        )
    for name, case, shapes in (("DCNv2", dcn_case, DCN), ("depthwise", depthwise_case, DEPTHWISE)):
        contenders = {}
        for label, size in (("tenth", batch), ("full", 10 * batch)):
            tensors, ours, _ = case(size, *shapes["headline"])
            contenders[label] = training_call(ours, tensors, torch.float16, options)
        times = interleave(contenders, device, rounds=options.rounds, warmup=1)
        print(
            f"{name + ', whole':<34}{times.seconds('full') * 1e3:8.2f}"
            f"{times.speedup('tenth', 'full'):30.1f}x"
        )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", default="", help='run the rows that contain this, such as "X3D"')
    parser.add_argument("--kernels", action="store_true", help="bytes moved, and growth with size")
    parser.add_argument(
        "--channels-last", action="store_true", help="for ours and the peer's input"
    )
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe(options.device))
    if options.kernels:
        time_kernels(options)
        return
    for title, case, shapes in (
        ("DCNv2", dcn_case, DCN),
        ("deform_conv2d", deform_case, DEFORM),
        ("depthwise", depthwise_case, DEPTHWISE),
    ):
        print(f"{title}, batch {options.batch}")
        for name, shape in shapes.items():
            if options.only in f"{title} {name}":
                compare(name, case(options.batch, *shape), options)


if __name__ == "__main__":
    main()
