"""Forward plus backward of FusedLayerNorm and FusedRMSNorm against torch's modules."""

import torch
from torch import nn

from apex_compat.normalization import FusedLayerNorm, FusedRMSNorm
from benchmarks.timing import argument_parser, describe, interleave

# (rows, features, calls per round): host overhead decides, a BERT batch, and 25M elements.
SHAPES = [(8, 64, 200), (4096, 768, 3), (24576, 1024, 1)]
PAIRS = [(FusedLayerNorm, nn.LayerNorm), (FusedRMSNorm, nn.RMSNorm)]


def training_call(layer, x, grad):
    tensors = [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), tensors, grad)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--rms", action="store_true", help="time RMSNorm too")
    args = parser.parse_args()
    print(describe(args.device))
    for rows, features, calls in SHAPES:
        for dtype in (torch.float32, torch.float16):
            print(f"{rows} x {features}, {dtype}")
            x = torch.randn(rows, features, device=args.device, dtype=dtype, requires_grad=True)
            grad = torch.randn_like(x)
            for pair in PAIRS if args.rms else PAIRS[:1]:
                layers = {cls.__name__: cls(features).to(args.device, dtype) for cls in pair}
                contenders = {name: training_call(layer, x, grad) for name, layer in layers.items()}
                print(" ", interleave(contenders, args.device, calls=calls).compare(*layers))


if __name__ == "__main__":
    main()
