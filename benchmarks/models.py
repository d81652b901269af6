"""The two shapes that real scripts train, small enough that the host decides the step time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn


class Encoder(nn.Module):
    """One layer of BERT, written out as the scripts of its day did."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o, self.up, self.down = (
            nn.Linear(width, width) for _ in range(6)
        )
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.drop = nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.q(x) @ self.k(x).transpose(-1, -2) / 3
        x = self.first(x + self.drop(self.o(self.drop(scores.softmax(-1)) @ self.v(x))))
        return self.second(x + self.drop(self.down(F.gelu(self.up(x)))))


def bert(layers: int = 12, width: int = 128) -> nn.Module:
    return nn.Sequential(*(Encoder(width) for _ in range(layers)))


def resnet() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


def stack(layers: int, width: int, device: torch.device) -> nn.Module:
    """Pairs of Linear and Tanh, for any number and size of tensors."""
    torch.manual_seed(0)
    blocks = (module for _ in range(layers) for module in (nn.Linear(width, width), nn.Tanh()))
    model = nn.Sequential(*blocks)
    for layer in model[::2]:  # or else gradients vanish, and denormals decide the timing
        nn.init.orthogonal_(layer.weight)
    return model.to(device)


#: Each model's constructor and the shape of its batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-50": (resnet, (2, 3, 64, 64)),
    "BERT-shaped": (bert, (2, 16, 128)),
}
