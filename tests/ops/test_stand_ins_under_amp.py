"""Wrapped as old projects wrap them, the stand-ins need no repair, and follow fp32."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import apex_compat
from apex_compat import amp, scaled_masked_softmax_cuda
from apex_compat.contrib.group_norm import GroupNorm
from apex_compat.fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from apex_compat.ops import maskrcnn_ext
from apex_compat.ops.inplace_abn import ABN, InPlaceABN

from .reference import relative_error

pytest.importorskip("torchvision")

EXAMPLE = Path(__file__).parents[2] / "migrations/maskrcnn_fork"


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = torch.eye(x.size(-1), dtype=torch.bool, device=x.device)[None, None]
        ctx.save_for_backward(y := scaled_masked_softmax_cuda.forward(x, mask, torch.tensor(0.5)))
        return y

    @staticmethod
    def backward(ctx, grad):
        return scaled_masked_softmax_cuda.backward(grad, *ctx.saved_tensors, torch.tensor(0.5))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        wgrad_gemm_accum_fp32(x, grad, total := torch.zeros_like(weight, dtype=torch.float))
        return grad @ weight.to(grad.dtype), total


class DeformPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rois, offset):
        output, count = (x.new_empty(len(rois), 4, 2, 2) for _ in range(2))
        ctx.numbers = (False, 1.0, 4, 1, 2, 2, 2, 0.1)
        maskrcnn_ext.deform_psroi_pooling_forward(x, rois, offset, output, count, *ctx.numbers)
        ctx.save_for_backward(x, rois, offset, count)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, _, offset, _ = saved = ctx.saved_tensors
        d_x, d_offset = torch.zeros_like(x), torch.zeros_like(offset)
        maskrcnn_ext.deform_psroi_pooling_backward(grad, *saved, d_x, d_offset, *ctx.numbers)
        return d_x, None, d_offset


class Everything(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.apply_align, self.apply_loss = layers["Align"].apply, layers["FocalLoss"].apply
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 4, 1, bias=False),
            InPlaceABN(4, activation="elu", activation_param=1),
            layers["DeformConv"](4, groups=2),
            GroupNorm(2, 4, act="silu"),
            ABN(4, activation="elu", activation_param=1),
        )
        self.trunk[2].offset.bias.data.fill_(0.5)  # away from the kinks at whole pixels
        self.shift, self.weight = (
            nn.Parameter(torch.rand(2, 2, 2, 2)),
            nn.Parameter(torch.randn(3, 16)),
        )

    def forward(self, x):
        x = self.trunk(x)
        x = x + Softmax.apply(x)
        rois = torch.tensor([[0, 1, 1, 4, 4], [1, 0, 2, 3, 5.0]], device=x.device)
        pooled = self.apply_align(x, rois, 1.0, 2) + DeformPool.apply(x, rois, self.shift)
        logits = Linear.apply(pooled.flatten(1), self.weight)
        return self.apply_loss(logits, rois[:, 0].int()).sum()


@pytest.fixture
def layers(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    with apex_compat.install():
        return runpy.run_path(str(EXAMPLE / "detector/layers.py"))


@pytest.mark.filterwarnings("error:apex_compat")
@pytest.mark.parametrize("level", ["O1", "O2", "O3", "O4", "O5", "torch.amp"])
def test_no_repair_is_needed(device, layers, level, monkeypatch):
    monkeypatch.setenv("APEX_COMPAT_REPAIR", "0")
    reference, x = Everything(layers).to(device), torch.randn(2, 3, 6, 6, device=device)
    model = copy.deepcopy(reference)
    reference(x).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if level == "torch.amp":
        with torch.autocast(device, torch.half):
            loss = model(x)
        loss.backward()
    else:
        amp.initialize(model, optimizer, opt_level=level, loss_scale=16, verbosity=0)
        with amp.scale_loss(model(x), optimizer) as scaled:
            scaled.backward()
    got = torch.cat([p.grad.flatten() for p in amp.master_params(optimizer)])
    wanted = torch.cat([p.grad.flatten() for p in reference.parameters()]).cpu()
    assert 0 < relative_error(got, wanted) < (0.06 if level in ("O4", "O5") else 0.01)
