"""Trains a character-level language model in mixed precision."""

import argparse
import math
import os
import sys
import tempfile
import time
from pydoc_data.topics import topics

import torch
import torch.nn as nn
import torch.nn.functional as F

from apex_compat import amp
from apex_compat.optimizers import FusedAdam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a text file (default: Python's built-in language reference)")
parser.add_argument("--opt-level", default="O2")
parser.add_argument("--loss-scale", default=None)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--context", type=int, default=8, help="characters to predict from")
parser.add_argument("--hidden", type=int, default=96)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--clip", type=float, default=1.0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--print-freq", type=int, default=50)
parser.add_argument("--save", help="write a checkpoint here, halfway through")
parser.add_argument("--resume", help="go on from this checkpoint")
parser.add_argument(
    "--check-resume", action="store_true", help="also resume from halfway, and compare the weights"
)

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class CharModel(nn.Module):
    def __init__(self, alphabet, context, hidden, embedding=12):
        super().__init__()
        self.embed = nn.Embedding(alphabet, embedding)
        self.body = nn.Sequential(
            nn.Linear(context * embedding, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Linear(hidden, alphabet),
        )

    def forward(self, characters):
        return self.body(self.embed(characters).flatten(1))


def load_text(args):
    if args.data is None:
        text = "\n".join(topics[name] for name in sorted(topics))
    else:
        try:
            with open(args.data, encoding="utf-8-sig", errors="replace") as file:
                text = file.read()
        except OSError as error:
            parser.error(f"cannot read --data {args.data}: {error.strerror}")
    needed = 10 * (args.context + 2)
    if len(text) < needed:
        parser.error(f"{args.data} has {len(text)} characters, and training needs {needed}")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    data = torch.tensor([index[character] for character in text])
    split = len(data) * 9 // 10
    return data[:split], data[split:], len(index)


def get_batch(data, context, size, seed):
    """The batch depends on the seed alone, so a resumed run sees the same ones."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(data) - context, (size, 1), generator=generator)
    windows = data[starts + torch.arange(context + 1)].to(device)
    return windows[:, :-1], windows[:, -1]


def train(args, data, alphabet, save=None, resume=None, verbosity=1):
    torch.manual_seed(args.seed)
    model = CharModel(alphabet, args.context, args.hidden).to(device)
    optimizer = FusedAdam(model.parameters(), lr=args.lr, weight_decay=0.01)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, loss_scale=args.loss_scale, verbosity=verbosity
    )

    first_step = 0
    if resume:
        checkpoint = torch.load(resume, map_location=device)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        amp.load_state_dict(checkpoint["amp"])
        first_step = checkpoint["step"]
        print(f"=> resumed from step {first_step}")

    start = time.time()
    for step in range(first_step, args.steps):
        for group in optimizer.param_groups:
            group["lr"] = args.lr * (1 - step / args.steps)
        inputs, targets = get_batch(data, args.context, args.batch_size, seed=args.seed + step)
        loss = F.cross_entropy(model(inputs), targets)

        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), args.clip)
        optimizer.step()

        done = step + 1
        if done % args.print_freq == 0:
            elapsed = time.time() - start
            print(
                f"step {done:5d}/{args.steps}  loss {loss.item():.4f}  {elapsed:.1f} s", flush=True
            )
        if save and done == (args.steps + 1) // 2:
            checkpoint = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "amp": amp.state_dict(),
                "step": done,
            }
            torch.save(checkpoint, save)
            print(f"=> saved a checkpoint at step {done}")
    return model, [*model.state_dict().values(), *amp.master_params(optimizer)]


def evaluate(args, model, data):
    inputs, targets = get_batch(data, args.context, 4096, seed=args.seed)
    with torch.no_grad():
        return F.cross_entropy(model.eval()(inputs), targets).item()


def main():
    args = parser.parse_args()
    if args.check_resume and args.resume:
        parser.error("--check-resume makes its own checkpoint, so drop --resume")
    train_data, valid_data, alphabet = load_text(args)
    print(f"{len(train_data)} characters to train on, {alphabet} distinct, on {device}")

    with tempfile.TemporaryDirectory() as folder:
        save = args.save or (os.path.join(folder, "half.pt") if args.check_resume else None)
        model, weights = train(args, train_data, alphabet, save, args.resume)
        if args.check_resume:
            _, resumed = train(args, train_data, alphabet, resume=save, verbosity=0)
            if not all(map(torch.equal, weights, resumed)):
                sys.exit("The resumed run differs from the uninterrupted one.")
            print("The resumed run equals the uninterrupted one bit for bit.")

    loss = evaluate(args, model, valid_data)
    print(f"validation loss {loss:.4f}  perplexity {math.exp(loss):.2f}")


if __name__ == "__main__":
    main()
