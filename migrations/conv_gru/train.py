"""Train a speech-style model, Conv2d into a GRU, to tell which way a tone moves."""

import argparse

import numpy as np
import torch
from apex import amp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BANDS, FRAMES, HIDDEN = 8, 12, 16


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--seed", default=0, type=int)
    return parser.parse_args()


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.gru = nn.GRU(4 * BANDS, HIDDEN)
        self.fc = nn.Linear(HIDDEN, 3)

    def forward(self, spectrograms):
        frames = torch.relu(self.conv(spectrograms)).flatten(1, 2).permute(2, 0, 1)
        # This state is fp32, and the frames are fp16.
        state = torch.zeros(1, len(spectrograms), HIDDEN, device=spectrograms.device)
        return self.fc(self.gru(frames, state)[1][0])


def tones(count):
    """Noisy spectrograms of a tone that falls, holds or rises, and which of the three it is."""
    labels = np.random.randint(3, size=count)
    spectrograms = np.random.normal(0, 0.1, (count, 1, BANDS, FRAMES)).astype(np.float)
    frames = np.arange(FRAMES)
    for spectrogram, label in zip(spectrograms, labels, strict=True):
        spectrogram[0, (np.random.randint(BANDS) + (label - 1) * frames) % BANDS, frames] += 2
    return TensorDataset(torch.from_numpy(spectrograms).float(), torch.from_numpy(labels))


def main():
    args = parse()
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Listener().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)
    batches = iter(DataLoader(tones(16 * args.steps), batch_size=16))

    for step in range(1, args.steps + 1):
        spectrograms, labels = batches.next()
        loss = nn.functional.cross_entropy(model(spectrograms.to(device)), labels.to(device))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 5.0)
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
