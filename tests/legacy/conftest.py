import importlib
import sys

import pytest

import apex_compat
from tests.cli.conftest import python, write  # noqa: F401


@pytest.fixture
def installed():
    with apex_compat.install():
        yield


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports modules from ``tmp_path``, and forgets them afterwards."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(name):
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    own = {path.stem for path in tmp_path.rglob("*")} - {"apex_compat", "torch"}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]
