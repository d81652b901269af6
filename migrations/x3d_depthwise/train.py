"""Train a small X3D-style network to tell which way a dot moves through a clip."""

import argparse

import torch
import torch.nn.functional as F
from apex import amp
from depthwise_conv3d import DepthwiseConv3d
from torch import nn

FRAMES, SIDE, BATCH = 4, 5, 16
MOVES = torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


class Block(nn.Module):
    """An inverted bottleneck with squeeze and excitation. Only its depthwise layer sees motion."""

    def __init__(self, width, inner):
        super().__init__()
        self.expand = nn.Sequential(
            nn.Conv3d(width, inner, 1, bias=False),
            nn.BatchNorm3d(inner),
            nn.ReLU(inplace=True),
            DepthwiseConv3d(inner, inner, 3, padding=1, groups=inner),
            nn.BatchNorm3d(inner),
        )
        self.gate = nn.Sequential(
            nn.Conv3d(inner, 4, 1), nn.ReLU(inplace=True), nn.Conv3d(4, inner, 1), nn.Sigmoid()
        )
        self.project = nn.Sequential(nn.Conv3d(inner, width, 1, bias=False), nn.BatchNorm3d(width))

    def forward(self, x):
        inner = self.expand(x)
        inner = inner * self.gate(inner.mean((2, 3, 4), keepdim=True))
        return F.relu(x + self.project(F.silu(inner)))


class X3D(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(1, 8, 1)
        self.block = Block(8, 18)
        self.fc = nn.Linear(8, len(MOVES))

    def forward(self, clips):
        return self.fc(self.block(self.stem(clips)).mean((2, 3, 4)))


def moving_dots(count):
    """Noisy clips of a dot that moves one pixel in each frame, and the index of its move."""
    labels, frames = torch.randint(len(MOVES), (count,)), torch.arange(FRAMES)
    clips = 0.1 * torch.randn(count, 1, FRAMES, SIDE, SIDE)
    for clip, label in zip(clips, labels, strict=True):
        y, x = (torch.randint(SIDE, (2, 1)) + MOVES[label, :, None] * frames) % SIDE
        clip[0, frames, y, x] += 3
    return clips, labels


def main():
    args = parse()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = X3D().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, max_loss_scale=2.0**9
    )

    for step in range(1, args.steps + 1):
        clips, labels = moving_dots(BATCH)
        loss = F.cross_entropy(model(clips.to(device)), labels.to(device))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if step == 1 or step % 5 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
