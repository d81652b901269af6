"""Train a two-stage detector to find and name boxes in noise, through a vendored ``_C``."""

import argparse

import torch
import torch.nn.functional as F
from apex import amp
from detector.layers import Align, DeformConv, FocalLoss, nms
from torch import nn

SIDE, STRIDE, CLASSES, BATCH, PROPOSALS = 32, 4, 2, 8, 3


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


def normalized(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


def overlap(a, b):
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2]) + 1
    shared = sides.clamp(min=0).prod(-1)
    area_a, area_b = ((box[..., 2:] - box[..., :2] + 1).prod(-1) for box in (a, b))
    return shared / (area_a + area_b - shared)


class Detector(nn.Module):
    """Returns its loss, as maskrcnn-benchmark's models do. Boxes stay in fp32."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            normalized(nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False)),
            normalized(nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False)),
            normalized(DeformConv(16, groups=2)),
        )
        self.proposer = nn.Conv2d(16, 5, 1)
        self.proposer.bias.data.copy_(torch.tensor([-2.0, 1, 1, 1, 1]))
        self.classifier = nn.Linear(16 * 3 * 3, CLASSES + 1)

    def forward(self, images, boxes, labels):
        features, boxes = self.backbone(images), boxes.float()
        logits, reach = self.proposer(features).flatten(2).transpose(1, 2).split([1, 4], -1)
        cells = (torch.arange(SIDE // STRIDE, device=images.device) + 0.5) * STRIDE
        centres = torch.cartesian_prod(cells, cells).flip(1)

        # The first stage: is a cell inside the box, and how far is it from each side?
        wanted = torch.cat([centres - boxes[:, None, :2], boxes[:, None, 2:] - centres], -1)
        inside = wanted.amin(-1) > 0
        loss = FocalLoss.apply(logits.flatten(0, 1), inside.flatten().int()).sum() / inside.sum()
        loss = loss + F.smooth_l1_loss(reach[inside].float(), wanted[inside] / STRIDE)

        # The second stage names the best proposals and the true box, each as far as it overlaps.
        reach = reach.detach().float().relu() * STRIDE
        proposals = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        rois, classes, one_hot = [], [], torch.eye(CLASSES + 1, device=images.device)
        for image, (found, scores) in enumerate(zip(proposals, logits.detach(), strict=True)):
            kept = nms(found, scores[:, 0], 0.5)
            best = kept[scores[kept, 0].argsort(descending=True)[:PROPOSALS]]
            found = torch.cat([found[best], boxes[image, None]])
            rois.append(F.pad(found, (1, 0), value=image))
            share = overlap(found, boxes[image])[:, None]
            classes.append(torch.lerp(one_hot[0], one_hot[labels[image]], share))
        pooled = Align.apply(features, torch.cat(rois), 1 / STRIDE, 3)
        return loss + F.cross_entropy(
            self.classifier(pooled.flatten(1)).float(), torch.cat(classes)
        )


def scenes(count):
    """Images with one box each, its corners, and its class from 1 on."""
    images = 0.2 * torch.randn(count, 3, SIDE, SIDE)
    corners = torch.randint(0, SIDE // 2, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(8, SIDE // 2, (count, 2))], 1)
    labels = torch.randint(1, CLASSES + 1, (count,))
    for image, (x1, y1, x2, y2), label in zip(images, boxes, labels, strict=True):
        image[label, y1 : y2 + 1, x1 : x2 + 1] += 1
    return images, boxes, labels


def main():
    args = parse()
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Detector().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, max_loss_scale=2.0**9
    )

    recent = []  # a rounding can change which proposals are kept, so single steps are noisy
    for step in range(1, args.steps + 1):
        loss = model(*(tensor.to(device) for tensor in scenes(BATCH)))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        recent.append(loss.item())
        if step == 1 or step % 10 == 0:
            print(f"step {step:3d}  loss {sum(recent) / len(recent):.4f}")
            recent.clear()


if __name__ == "__main__":
    main()
