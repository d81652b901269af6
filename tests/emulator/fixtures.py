"""Fixtures that run one test on every backend. Import them in a folder's conftest.py."""

import pytest

from .backend import emulated

_NATIVE = ["cpp", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def _use(name, monkeypatch, **controls):
    monkeypatch.setenv("APEX_COMPAT_KERNELS", "torch" if name == "torch" else "strict")
    if name == "emulator":
        with emulated(**controls):
            yield "cpu"
    else:
        yield "cuda" if name == "cuda" else "cpu"


@pytest.fixture(params=_NATIVE)
def native_device(request, monkeypatch):
    """A device whose kernels are native. The emulator runs blocks and threads in reverse."""
    yield from _use(request.param, monkeypatch, reversed=True)


@pytest.fixture(params=["torch", *_NATIVE])
def kernel_device(request, monkeypatch):
    """A device for each backend, the torch definitions among them."""
    yield from _use(request.param, monkeypatch)
