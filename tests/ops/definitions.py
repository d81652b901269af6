"""maskrcnn-benchmark's operators and in-place ABN, in fp64 and one element at a time."""

import itertools
import math

import torch
import torch.nn.functional as F


def nms(boxes, scores, suppresses):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + 1, 0) * max(y2 - y1 + 1, 0)

    def iou(a, b):
        shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return shared / (area(*a) + area(*b) - shared)

    boxes, kept = boxes.tolist(), []
    for index in scores.argsort(descending=True).tolist():
        if not any(suppresses(iou(boxes[index], boxes[other])) for other in kept):
            kept.append(index)
    return sorted(kept)


def roi_align(input, rois, scale, pooled, ratio):
    def shares(low, high, bins, size):
        """How much each pixel of an axis counts in each bin."""
        side = max((high - low) * scale, 1)
        samples = ratio if ratio > 0 else math.ceil(side / bins)
        table = torch.zeros(bins, size, dtype=torch.double)
        for index, sample in itertools.product(range(bins), range(samples)):
            place = low * scale + (index + (sample + 0.5) / samples) * side / bins
            if -1 <= place <= size:
                distance = torch.arange(size).double() - min(max(place, 0), size - 1)
                table[index] += (1 - distance.abs()).relu() / samples
        return table

    height, width = input.shape[2:]
    return torch.stack(
        [
            shares(y1, y2, pooled[0], height) @ input[int(n)] @ shares(x1, x2, pooled[1], width).T
            for n, x1, y1, x2, y2 in rois.tolist()
        ]
    )


def roi_pool(input, rois, scale, pooled):
    def pixels(low, high, index, bins, size):
        low, high = (int(math.copysign(abs(v * scale) + 0.5, v)) for v in (low, high))
        side = max(high - low + 1, 1)
        first, end = low + index * side // bins, low - (-(index + 1) * side // bins)
        return range(max(first, 0), min(end, size))

    _, channels, height, width = input.shape
    argmax = torch.full((len(rois), channels, *pooled), -1)
    for r, c, i, j in itertools.product(*map(range, argmax.shape)):
        n, x1, y1, x2, y2 = rois[r].tolist()
        rows, columns = pixels(y1, y2, i, pooled[0], height), pixels(x1, x2, j, pooled[1], width)
        places = [y * width + x for y in rows for x in columns]
        argmax[r, c, i, j] = max(
            places, key=input[int(n), c].flatten().tolist().__getitem__, default=-1
        )
    planes = input[rois[:, 0].long()].flatten(2)
    return planes.gather(2, argmax.clamp(min=0).flatten(2)).view(argmax.shape) * (
        argmax >= 0
    ), argmax


def focal_loss(logits, targets, gamma, alpha):
    def one(x, column, target):
        if target < 0:
            return 0 * x
        if target == column + 1:
            return -alpha * (1 - x.sigmoid()) ** gamma * x.sigmoid().log()
        return -(1 - alpha) * x.sigmoid() ** gamma * F.logsigmoid(-x)

    rows = zip(logits, targets.tolist(), strict=True)
    return torch.stack([torch.stack([one(x, c, t) for c, x in enumerate(row)]) for row, t in rows])


ACTIVATIONS = {
    "leaky_relu": lambda z, slope: torch.where(z > 0, z, slope * z),
    "elu": lambda z, alpha: torch.where(z > 0, z, alpha * z.expm1()),
    "identity": lambda z, _: z,
}


def inplace_abn(x, weight, bias, activation, param, statistics=None, eps=1e-5):
    last = x.movedim(1, -1)
    rows = last.reshape(-1, x.size(1))
    mean, var = statistics or (rows.mean(0), rows.var(0, unbiased=False))
    z = (last - mean) / (var + eps).sqrt() * (weight.abs() + eps) + bias
    return ACTIVATIONS[activation](z, param).movedim(-1, 1)
