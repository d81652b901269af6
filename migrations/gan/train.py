"""Train a small DCGAN to draw bars, with two optimizers and a scaler for each of three losses."""

import argparse

import torch
from apex import amp
from torch import nn

NOISE, SIZE = 8, 8


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=100, type=int)
    parser.add_argument("--batch-size", default=16, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


def generator():
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 16, 4, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(16, 1, 4, 2, 1),
        nn.Tanh(),
    )


def discriminator():
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(8, 1, 4),
        nn.Flatten(0),
    )


def bars(count):
    """Dark images with one bright row."""
    images = torch.full((count, 1, SIZE, SIZE), -1.0)
    images[torch.arange(count), 0, torch.randint(SIZE, (count,))] = 1.0
    return images


def main():
    args = parse()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    net_d, net_g = discriminator().to(device), generator().to(device)
    optimizer_d = torch.optim.Adam(net_d.parameters(), lr=2e-3, betas=(0.5, 0.999))
    optimizer_g = torch.optim.Adam(net_g.parameters(), lr=2e-3, betas=(0.5, 0.999))
    [net_d, net_g], [optimizer_d, optimizer_g] = amp.initialize(
        [net_d, net_g], [optimizer_d, optimizer_g], opt_level=args.opt_level, num_losses=3
    )
    criterion = nn.BCEWithLogitsLoss()
    ones = torch.ones(args.batch_size, device=device)
    zeros = torch.zeros(args.batch_size, device=device)

    for step in range(1, args.steps + 1):
        fake = net_g(torch.randn(args.batch_size, NOISE, 1, 1, device=device))

        net_d.zero_grad()
        real_loss = criterion(net_d(bars(args.batch_size).to(device)), ones)
        with amp.scale_loss(real_loss, optimizer_d, loss_id=0) as scaled:
            scaled.backward()
        fake_loss = criterion(net_d(fake.detach()), zeros)
        with amp.scale_loss(fake_loss, optimizer_d, loss_id=1) as scaled:
            scaled.backward()
        optimizer_d.step()

        net_g.zero_grad()
        generator_loss = criterion(net_d(fake), ones)
        with amp.scale_loss(generator_loss, optimizer_g, loss_id=2) as scaled:
            scaled.backward()
        optimizer_g.step()

        if step == 1 or step % 20 == 0:
            print(
                f"step {step:3d}  real loss {real_loss.item():.4f}  "
                f"fake loss {fake_loss.item():.4f}  generator loss {generator_loss.item():.4f}"
            )
    print("scales:", [scaler["loss_scale"] for scaler in amp.state_dict().values()])


if __name__ == "__main__":
    main()
