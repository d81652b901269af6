import pytest
import torch

from tests.emulator.fixtures import kernel_device, native_device

__all__ = ["kernel_device", "native_device"]


@pytest.fixture(autouse=True)
def _seeded_with_default_algorithms(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # training scripts set it
    torch.manual_seed(0)
