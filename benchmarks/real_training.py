"""Fine-tunes two pretrained models briefly in each precision, and compares the loss curves.

It downloads the models from huggingface.co, and needs the ``benchmarks`` extra.
"""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from apex_compat import amp
from apex_compat.optimizers import FusedAdam
from benchmarks.timing import argument_parser, describe

SETUPS = ("fp32", "torch.amp", "O1", "O2", "O5")
SCALE = 256.0  # a short run has no steps to spare for finding the scale
Loss = Callable[[nn.Module, int], Tensor]
Task = tuple[nn.Module, Loss, float]


def resnet(device: torch.device) -> Task:
    """On 40 of the handwritten digits in scikit-learn (UCI, by Alpaydin and Kaynak)."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1).to(device)
    labels = torch.tensor(digits.target, device=device)

    def loss(model: nn.Module, step: int) -> Tensor:
        chosen = torch.arange(10 * step, 10 * step + 10) % 40
        return F.cross_entropy(model(images[chosen]).float(), labels[chosen])

    # Batches this small give noisy statistics, so batch norm keeps the pretrained ones.
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    return model, loss, 2e-4


def gpt2(device: torch.device) -> Task:
    """On Python's built-in language reference. Dropout is off, so that runs can be compared."""
    name = "distilbert/distilgpt2"
    text = " ".join(topics["assignment"].split())[:3000]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)

    def loss(model: nn.Module, step: int) -> Tensor:
        window = tokens[:, 12 * step % 600 :][:, :13]
        return F.cross_entropy(model(window[:, :-1]).logits[0].float(), window[0, 1:])

    return AutoModelForCausalLM.from_pretrained(name).eval(), loss, 1e-4


def with_torch(model: nn.Module, loss_of: Loss, lr: float, mixed: bool) -> Iterator[float]:
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=SCALE, enabled=mixed)
    for step in itertools.count():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=mixed):
            loss = loss_of(model, step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


def with_amp(model: nn.Module, loss_of: Loss, lr: float, level: str) -> Iterator[float]:
    optimizer = FusedAdam(model.parameters(), lr=lr, weight_decay=0.01)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=SCALE, verbosity=0)
    for step in itertools.count():
        optimizer.zero_grad()
        loss = loss_of(model, step)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        yield loss.item()


def curve(task: Task, setup: str, steps: int, device: torch.device) -> list[float]:
    model, loss_of, lr = copy.deepcopy(task[0]).to(device), task[1], task[2]
    if setup.startswith("O"):
        losses = with_amp(model, loss_of, lr, setup)
    else:
        losses = with_torch(model, loss_of, lr, mixed=setup == "torch.amp")
    return list(itertools.islice(losses, steps))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plot", help="write the curves to this image file")
    args = parser.parse_args()
    print(describe(args.device))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    tasks = {"timm/resnet18.a1_in1k": resnet, "distilbert/distilgpt2": gpt2}
    for axes, (name, make) in zip(figure.subplots(1, 2), tasks.items(), strict=True):
        torch.manual_seed(0)
        task, curves = make(args.device), {}
        for setup, style in zip(SETUPS, ("k-", "C0--", "C1-.", "C2:", "C3x"), strict=True):
            losses = curves[setup] = curve(task, setup, args.steps, args.device)
            gaps = [abs(a - b) for a, b in zip(losses, curves["fp32"], strict=True)]
            print(
                f"{name:<24}{setup:<10} loss {losses[0]:.3f} to {losses[-1]:.3f}   distance from "
                f"fp32: mean {statistics.mean(gaps):.4f}, largest {max(gaps):.4f}",
                flush=True,
            )
            axes.plot(losses, style, label=setup, markersize=4)
        axes.set(title=name, xlabel="step", ylabel="training loss")
        axes.legend()
    if args.plot:
        figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
