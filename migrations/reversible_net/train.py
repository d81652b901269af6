"""Train a reversible network, which rebuilds its activations in backward from its output."""

import argparse

import torch
from apex import amp
from torch import nn

CLASSES = 4


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--depth", default=4, type=int)
    parser.add_argument("--opt-level", default="O1")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


class Reverse(torch.autograd.Function):
    """Applies (a, b) -> (b, a + f(b)) for each f, and keeps only the last pair."""

    @staticmethod
    def forward(ctx, a, b, layers):
        for layer in layers:
            a, b = b, a + layer(b)
        ctx.layers = layers
        ctx.save_for_backward(a, b)
        return a, b

    @staticmethod
    def backward(ctx, grad_a, grad_b):
        a, b = ctx.saved_tensors
        for layer in reversed(ctx.layers):
            # Under torch.autocast alone this call is outside the region, and meets fp32 weights
            # with an fp16 input.
            with torch.enable_grad():
                source = a.detach().requires_grad_()
                change = layer(source)
            change.backward(grad_b)
            a, b = b - change.detach(), a
            grad_a, grad_b = grad_b, grad_a + source.grad
        return grad_a, grad_b, None


class RevNet(nn.Module):
    def __init__(self, depth, width=4):
        super().__init__()
        self.stem = nn.Conv2d(1, 2 * width, 3, padding=1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.Tanh()) for _ in range(depth)
        )
        self.head = nn.Linear(2 * width * 6 * 6, CLASSES)

    def forward(self, x):
        a, b = Reverse.apply(*self.stem(x).chunk(2, dim=1), self.layers)
        return self.head(torch.cat([a, b], dim=1).flatten(1))


def main():
    args = parse()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = RevNet(args.depth).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)
    patterns = torch.randn(CLASSES, 1, 6, 6)

    for step in range(1, args.steps + 1):
        labels = torch.randint(CLASSES, (16,))
        images = patterns[labels] + torch.randn(16, 1, 6, 6)
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
