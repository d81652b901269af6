"""Removed helpers of torchvision."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

__all__ = [
    "INTERPOLATIONS",
    "ConvBNReLU",
    "NewEmptyTensorOp",
    "gen_bar_updater",
    "model_urls",
    "new_empty_tensor",
    "output_size",
]

INTERPOLATIONS = {
    code: f"PIL.Image.{name}"
    for code, name in enumerate("NEAREST LANCZOS BILINEAR BICUBIC BOX HAMMING".split())
}
#: The weights that a model had before it had a choice, in order of preference.
_FIRST_WEIGHTS = ("IMAGENET1K_V1", "KINETICS400_V1", "COCO_V1", "COCO_WITH_VOC_LABELS_V1")


def model_urls(family: str) -> dict[str, str]:
    """Where the original weights of each model of ``torchvision.models.family`` are."""
    models = importlib.import_module("torchvision.models")
    module = importlib.import_module(f"torchvision.models.{family.replace('.segmentation', '')}")
    urls = {}
    for name in models.list_models(include=dir(module)):
        weights = models.get_model_weights(name).__members__
        first = next(weights[each] for each in (*_FIRST_WEIGHTS, *weights) if each in weights)
        key = _old_key(name, first.name)
        urls[key] = urls[name] = first.url
        if "COCO_LEGACY" in weights:
            urls[f"{key}_legacy"] = weights["COCO_LEGACY"].url
    return urls


def _old_key(name: str, weights: str) -> str:
    if name.startswith("shufflenet_v2"):
        return f"shufflenetv2_{name[-4:].replace('_', '.')}"
    suffix = "_coco" if weights.startswith("COCO") else "_google" * (name == "inception_v3")
    return name + suffix


class ConvBNReLU(nn.Sequential):
    def __init__(
        self,
        in_planes: int,
        out_planes: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        norm_layer: Callable[[int], nn.Module] | None = None,
    ) -> None:
        padding = (kernel_size - 1) // 2
        super().__init__(
            nn.Conv2d(in_planes, out_planes, kernel_size, stride, padding, 1, groups, bias=False),
            (norm_layer or nn.BatchNorm2d)(out_planes),
            nn.ReLU6(inplace=True),
        )


class NewEmptyTensorOp(torch.autograd.Function):
    """An empty tensor of another shape, which stays in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty(tuple(shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.new_zeros(ctx.shape), None


def new_empty_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    return NewEmptyTensorOp.apply(x, shape)  # type: ignore[no-any-return]


def output_size(dim: int, input: Tensor, size: Any, scale_factor: Any) -> Any:
    """The last ``dim`` sizes of what ``interpolate`` gives."""
    if (size is None) == (scale_factor is None):
        raise ValueError("exactly one of size and scale_factor should be defined")
    if size is not None:
        return size
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * dim
    return [math.floor(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]


def gen_bar_updater() -> Callable[[int, int, int], None]:
    """A progress bar, as a ``reporthook`` for ``urlretrieve``."""
    bar = importlib.import_module("torch.hub").tqdm(total=None)

    def update(count: int, block_size: int, total_size: int) -> None:
        bar.total = total_size or None
        bar.update(count * block_size - bar.n)

    return update
