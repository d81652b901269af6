"""The autograd wrappers around the compiled extension."""

import torch
from apex import amp
from torch import nn
from torch.autograd.function import once_differentiable

from detector import _C

nms = amp.float_function(_C.nms)


class Align(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, rois, scale, side):
        ctx.save_for_backward(rois)
        ctx.sizes = (scale, side, side, *features.shape)
        return _C.roi_align_forward(features, rois, scale, side, side, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return _C.roi_align_backward(grad, *ctx.saved_tensors, *ctx.sizes, 2), None, None, None


class FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)
        ctx.options = (logits.size(1), 2.0, 0.25)
        return _C.sigmoid_focalloss_forward(logits, labels, *ctx.options)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return _C.sigmoid_focalloss_backward(*ctx.saved_tensors, grad, *ctx.options), None


class Deform(torch.autograd.Function):
    """A 3x3 convolution that keeps the size of its input."""

    @staticmethod
    def forward(ctx, x, offset, weight, groups):
        ctx.save_for_backward(x, offset, weight)
        ctx.geometry = (3, 3, 1, 1, 1, 1, 1, 1, groups, 1)
        output, spare = x.new_empty(len(x), len(weight), *x.shape[2:]), x.new_empty(0)
        _C.deform_conv_forward(x, weight, offset, output, spare, spare, *ctx.geometry, len(x))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, offset, weight = ctx.saved_tensors
        d_x, d_offset, d_weight = map(torch.zeros_like, (x, offset, weight))
        spare = x.new_empty(0)
        _C.deform_conv_backward_input(
            x, offset, grad, d_x, d_offset, weight, spare, *ctx.geometry, len(x)
        )
        _C.deform_conv_backward_parameters(
            x, offset, grad, d_weight, spare, spare, *ctx.geometry, 1, len(x)
        )
        return d_x, d_offset, d_weight, None


class DeformConv(nn.Conv2d):
    def __init__(self, channels, groups):
        super().__init__(channels, channels, 3, padding=1, groups=groups, bias=False)
        self.offset = nn.Conv2d(channels, 18, 3, padding=1)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x):
        return Deform.apply(x, self.offset(x), self.weight, self.groups)
