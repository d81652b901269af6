"""An FFT of length 64 on half activations. cuFFT accepts it and returns ComplexHalf.

As on the CPU, the result must be finite and later complex ops must run.
Needs a GPU, real or virtual.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Linear):
    def forward(self, x):
        spectrum = torch.fft.fft2(super().forward(x).abs() + 20)
        return self.then(spectrum)


problems = []
for level in ("O1", "O2"):
    for then in (lambda z: z.real, lambda z: z.mean(0).abs()):
        model = Net(64, 64).cuda()
        model.then = then
        try:
            out = amp.initialize(model, opt_level=level, verbosity=0)(torch.randn(64, 64).cuda())
            problems += [] if out.isfinite().all() else [f"{level}: not finite"]
        except RuntimeError as error:
            problems.append(f"{level}: {str(error).splitlines()[0]}")
assert not problems, problems
