"""The parts of ``apex.contrib`` that training scripts use. Each loads on first access."""

from types import ModuleType

from apex_compat._catalog import absent as _absent


def __getattr__(name: str) -> ModuleType:
    return _absent.submodule(__name__, name)
