"""Train through a checkpointing planner, whose result keeps the real layers in a plain dict."""

import argparse
import math

import torch
from apex import amp
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = 4


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


class Segment(nn.Module):
    """A path through a graph whose edges carry layers. They are not children of this module."""

    def __init__(self, layers, recompute):
        super().__init__()
        self.edges = {(i, i + 1): {"module": layer} for i, layer in enumerate(layers)}
        self.recompute = recompute

    def forward(self, x):
        for edge in self.edges.values():
            layer = edge["module"]
            x = checkpoint(layer, x, use_reentrant=True) if self.recompute else layer(x)
        return x


def plan(network):
    """Cut n layers into about sqrt(n) segments, and keep only the activations between them."""
    length = round(math.sqrt(len(network)))
    starts = range(0, len(network), length)
    return Segment([Segment(network[i : i + length], False) for i in starts], True)


def main():
    args = parse()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(8 * 4 * 4, CLASSES)),
    ).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    model, optimizer = amp.initialize(plan(network), optimizer, opt_level=args.opt_level)
    patterns = torch.randn(CLASSES, 1, 8, 8)

    for step in range(1, args.steps + 1):
        labels = torch.randint(CLASSES, (16,))
        images = (patterns[labels] + torch.randn(16, 1, 8, 8)).to(device).requires_grad_()
        loss = nn.functional.cross_entropy(model(images), labels.to(device))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
