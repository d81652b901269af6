"""Runs a script or a module as ``__main__``, so that it cannot tell it from Python's own way."""

import builtins
import importlib.util
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import Any

__all__ = ["execute", "execute_file", "new_main", "replace_first_on_path", "run_module"]

_replaced: list[ModuleType] = []  # their functions are still running


def replace_first_on_path(folder: str | None) -> None:
    """Put ``folder`` in place of the entry that Python added for our own command."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[:1] = [folder] if folder else []


def new_main() -> dict[str, Any]:
    """The namespace of a fresh ``__main__``. It stays for threads and exit handlers."""
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def run_module(name: str) -> None:
    """Do what ``python -m name`` does."""
    spec = _find_main(name)
    get_code = spec and getattr(spec.loader, "get_code", None)
    code = spec and get_code and get_code(spec.name)
    if not spec or not code:
        sys.exit(f"apex-compat run: no module named {name} that can be run")
    sys.argv[0] = spec.origin or name
    namespace = new_main()
    namespace.update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    exec(code, namespace)


def _find_main(name: str) -> ModuleSpec | None:
    if not name or name.startswith("."):
        return None
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise
    is_package = spec and spec.submodule_search_locations is not None
    return _find_main(f"{name}.__main__") if is_package else spec


def execute_file(code: CodeType | None, path: str, namespace: dict[str, Any]) -> None:
    """Run the script at ``path``, from ``code`` if it has been rewritten."""
    loader = SourceFileLoader("__main__", path)
    namespace.update(
        __file__=path, __cached__=None, __loader__=loader, __package__=None, __spec__=None
    )
    execute(lambda: exec(code or _compile(path), namespace))


def _compile(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def execute(program: Callable[[], object]) -> None:
    """Call ``program``, and keep our frames out of the traceback of an error that ends the process.

    The error itself goes on to Python, which then sets the exit status, or dies of the signal.
    """
    try:
        program()
    except BaseException:
        hook = sys.excepthook

        def print_trimmed(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
            while traceback and _is_machinery(traceback):
                traceback = traceback.tb_next
            hook(kind, error.with_traceback(traceback), traceback)

        sys.excepthook = print_trimmed
        raise


def _is_machinery(traceback: TracebackType) -> bool:
    """Whether this entry is ours, or leads to one of ours through the command's entry point."""
    entry: TracebackType | None = traceback
    while entry and entry.tb_frame.f_globals is not globals():
        entry = entry.tb_next
    return entry is not None or traceback.tb_frame.f_globals is vars(runpy)
