"""An O2 spectral layer views its half weight as complex.

The product must run, although no device has one for ComplexHalf.
"""

import torch
from torch import nn

from apex_compat import amp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(9, 9, 2))

    def forward(self, x):
        return (torch.fft.rfft(x) @ torch.view_as_complex(self.weight)).abs()


assert amp.initialize(Net(), opt_level="O2", verbosity=0)(torch.randn(4, 16)).isfinite().all()
