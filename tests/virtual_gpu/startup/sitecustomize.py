"""Gives the virtual GPU to each Python that starts below ``python -m tests.virtual_gpu``."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
#: This checkout's ``tests`` package, under a name that leaves a script's own ``tests`` alone.
_PACKAGE = "_apex_compat_tests"


def _installer(name):
    def install(_imported):
        if _PACKAGE not in sys.modules:
            path = os.path.join(_HERE, os.pardir, os.pardir, "__init__.py")
            spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.normpath(path))
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(f"{_PACKAGE}.virtual_gpu.{name}").install()

    return install


def _run_hidden_sitecustomize():
    """Run the one that Python would have found without this folder."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this)


if importlib.util.find_spec("wrapt"):  # or else this is some other Python of the machine
    import wrapt

    wrapt.register_post_import_hook(_installer("torch_ops"), "torch")
    wrapt.register_post_import_hook(
        _installer("our_kernels"), "apex_compat._kernels.runtime.devices"
    )
_run_hidden_sitecustomize()
