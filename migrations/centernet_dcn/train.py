"""Train a CenterNet-style detector, with deformable upsampling, to find boxes in noise."""

import argparse

import torch
import torch.nn.functional as F
from apex import amp
from dcn_v2 import DCN
from torch import nn

SIDE, DOWN, CLASSES, BATCH = 32, 2, 2, 8


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


def normalized(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


def deformable(inputs, outputs):
    return normalized(DCN(inputs, outputs, (3, 3), stride=1, padding=1, deformable_groups=1))


class CenterNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = normalized(nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False))
        self.coarse = normalized(nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False))
        self.project, self.node = deformable(16, 8), deformable(8, 8)
        self.heatmap, self.size = nn.Conv2d(8, CLASSES, 1), nn.Conv2d(8, 2, 1)
        self.heatmap.bias.data.fill_(-2.19)

    def forward(self, images):
        fine = self.fine(images)
        up = F.interpolate(self.project(self.coarse(fine)), scale_factor=2)
        features = self.node(fine + up)
        return {"hm": self.heatmap(features), "wh": self.size(features)}


def scenes(count):
    """Images with one box each, the heatmaps of their centres, and their sizes in cells."""
    images = 0.2 * torch.randn(count, 3, SIDE, SIDE)
    heatmaps = torch.zeros(count, CLASSES, SIDE // DOWN, SIDE // DOWN)
    radii = torch.randint(1, 4, (count, 2))
    cells = torch.arange(SIDE // DOWN)
    for image, heatmap, (rx, ry) in zip(images, heatmaps, radii, strict=True):
        label, (x, y) = torch.randint(CLASSES, ()), torch.randint(3, SIDE // DOWN - 3, (2,))
        image[label, DOWN * (y - ry) : DOWN * (y + ry), DOWN * (x - rx) : DOWN * (x + rx)] += 1
        heatmap[label] = torch.exp(-((cells[:, None] - y) ** 2 + (cells - x) ** 2) / 2)
    return images, heatmaps, 2.0 * radii


def detection_loss(output, heatmaps, sizes):
    """A focal loss on the heatmap, and an L1 loss on the size at each centre."""
    p, is_centre = output["hm"].sigmoid().clamp(1e-4, 1 - 1e-4), heatmaps == 1
    hit, miss = (1 - p) ** 2 * p.log(), (1 - heatmaps) ** 4 * p**2 * (1 - p).log()
    predicted = (output["wh"] * is_centre.any(1, keepdim=True)).sum((2, 3))
    return -torch.where(is_centre, hit, miss).sum() / len(sizes) + 0.1 * F.l1_loss(predicted, sizes)


def main():
    args = parse()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = CenterNet().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, max_loss_scale=2.0**9
    )

    for step in range(1, args.steps + 1):
        images, heatmaps, sizes = (tensor.to(device) for tensor in scenes(BATCH))
        loss = detection_loss(model(images), heatmaps, sizes)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if step == 1 or step % 5 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
