"""Masked-language-model pretraining of a small BERT, on the optimizer API of early 2019."""

import argparse
import math

import torch
from apex.normalization.fused_layer_norm import FusedLayerNorm as BertLayerNorm
from apex.optimizers import FP16_Optimizer, FusedAdam
from torch import nn

VOCABULARY, MASK, LENGTH, HIDDEN, HEADS = 17, 16, 12, 32, 2


class BertLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.attention_output = nn.Linear(HIDDEN, HIDDEN)
        self.attention_LayerNorm = BertLayerNorm(HIDDEN, eps=1e-12)
        self.intermediate = nn.Linear(HIDDEN, 2 * HIDDEN)
        self.output = nn.Linear(2 * HIDDEN, HIDDEN)
        self.output_LayerNorm = BertLayerNorm(HIDDEN, eps=1e-12)

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        context = (scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape)
        x = self.attention_LayerNorm(x + self.attention_output(context))
        return self.output_LayerNorm(x + self.output(nn.functional.gelu(self.intermediate(x))))


class BertForMaskedLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, HIDDEN)
        self.position_embeddings = nn.Embedding(LENGTH, HIDDEN)
        self.LayerNorm = BertLayerNorm(HIDDEN, eps=1e-12)
        self.encoder = nn.Sequential(BertLayer(), BertLayer())
        self.decoder = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens, labels):
        x = self.LayerNorm(self.word_embeddings(tokens) + self.position_embeddings.weight)
        scores = self.decoder(self.encoder(x)).view(-1, VOCABULARY)
        return nn.functional.cross_entropy(scores, labels.view(-1), ignore_index=-1)


def make_batch(size):
    """Sentences that alternate between two words, with a quarter of the words masked."""
    sentences = torch.randint(MASK, (size, 2)).repeat(1, LENGTH // 2)
    masked = torch.rand(size, LENGTH) < 0.25
    return sentences.masked_fill(masked, MASK), sentences.masked_fill(~masked, -1)


def warmup_linear(progress, warmup):
    return progress / warmup if progress < warmup else 1.0 - progress


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--train_batch_size", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--warmup_proportion", type=float, default=0.1)
    parser.add_argument("--loss_scale", type=float, default=0, help="0 for dynamic scaling")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = BertForMaskedLM().half().to(device)

    named = list(model.named_parameters())
    no_decay = {name for name, _ in named if "bias" in name or "LayerNorm" in name}
    groups = [
        {"params": [p for name, p in named if name not in no_decay], "weight_decay": 0.01},
        {"params": [p for name, p in named if name in no_decay], "weight_decay": 0.0},
    ]
    optimizer = FusedAdam(groups, lr=args.learning_rate, bias_correction=False, max_grad_norm=1.0)
    if args.loss_scale == 0:
        optimizer = FP16_Optimizer(optimizer, dynamic_loss_scale=True)
    else:
        optimizer = FP16_Optimizer(optimizer, static_loss_scale=args.loss_scale)

    total = 0.0
    for step in range(1, args.steps + 1):
        loss = model(*(tensor.to(device) for tensor in make_batch(args.train_batch_size)))
        optimizer.backward(loss)
        rate = args.learning_rate * warmup_linear(step / args.steps, args.warmup_proportion)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if step % 10 == 0:
            print(f"step {step:4d}  loss {total / 10:.4f}  scale {optimizer.cur_scale:g}")
            total = 0.0


if __name__ == "__main__":
    main()
