"""Installs apex_compat in each Python process that a program under ``install`` starts.

Any Python on the machine can end up here, so this file keeps to syntax that all of them accept, and
does nothing in one that could not use the package.
"""

import os
import sys


def _inherit(here):  # type: (str) -> None
    import importlib.util

    if importlib.util.find_spec("apex_compat") is None:
        if importlib.util.find_spec("torch") is None:
            return
        # The parent ran from a checkout that is not installed.
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(here))))
        try:
            importlib.import_module("apex_compat")
        finally:
            sys.path.pop()
    importlib.import_module("apex_compat._legacy.session").inherit()


def _run_hidden_sitecustomize():  # type: () -> None
    """Run the sitecustomize that Python would have found without this one."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    try:
        _run_hidden_sitecustomize()
    finally:
        if sys.version_info >= (3, 10) and "APEX_COMPAT_INHERITED" in os.environ:
            _inherit(_here)
