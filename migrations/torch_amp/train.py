"""Train a set predictor with torch.amp. It never imports apex, and plain torch stops it twice."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH = 4, 16


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--fp32", action="store_true")
    return parser.parse_args()


class Checkpoint(torch.autograd.Function):
    """A hand-written checkpoint, from before torch's own knew of autocast."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)  # an fp16 input meets fp32 weights
        return None, x.grad


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x):
        return self.head(Checkpoint.apply(self.block, self.stem(x)))


def quality_loss(scores, labels, quality):
    target = torch.zeros_like(scores)
    target[torch.arange(len(labels)), labels] = quality  # fp32 is written into fp16
    return F.binary_cross_entropy_with_logits(scores, target)


def main():
    args = parse()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Predictor().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0, enabled=not args.fp32)
    patterns = torch.randn(CLASSES, 8)

    for step in range(1, args.steps + 1):
        labels = torch.randint(CLASSES, (32,))
        x, quality = patterns[labels] + 0.3 * torch.randn(32, 8), 1 - 0.02 * torch.rand(32)
        with torch.autocast(device, torch.float16, enabled=not args.fp32):
            loss = quality_loss(model(x.to(device)), labels.to(device), quality.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
