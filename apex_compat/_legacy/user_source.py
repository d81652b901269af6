"""Applies the rules of ``migrate`` to the user's own modules as they are imported.

The files stay as they are, and so does Python's bytecode cache, which plain Python also reads.
"""

import functools
import importlib.util
import io
import linecache
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

from apex_compat._legacy import script
from apex_compat._legacy.callers import NEVER_THE_USERS, is_users_folder
from apex_compat._legacy.hooks import Hooks, SearchPath, find_after
from apex_compat._legacy.notices import Notices
from apex_compat.migrate import engine
from apex_compat.migrate.edits import splice
from apex_compat.migrate.rules import IMPORT_RULES

__all__ = ["compile_file", "install"]


def install(hooks: Hooks, notices: Notices) -> None:
    hooks.add_finder(_UserFinder(notices))
    hooks.insert(sys.path_hooks, len(sys.path_hooks), functools.partial(_ScriptFinder, notices))
    hooks.callback(_forget_scripts)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell:
        transformers = shell.input_transformers_post
        hooks.insert(transformers, len(transformers), functools.partial(_rewrite_cell, notices))


def compile_file(path: str, notices: Notices) -> CodeType | None:
    """The code of a rewritten file, or None if Python can take the file as it is."""
    try:
        with open(path, "rb") as file:
            text = importlib.util.decode_source(file.read())
    except (OSError, SyntaxError, ValueError):
        return None  # Python will report it, in its own words
    rewritten = _rewrite(text, path, notices)
    linecache.cache.pop(path, None)
    if rewritten is text:
        return None
    # TorchScript compiles what `inspect.getsource` gives. An entry with no time never expires.
    linecache.cache[path] = len(rewritten), None, io.StringIO(rewritten).readlines(), path
    return compile(rewritten, path, "exec", dont_inherit=True)


def _rewrite(text: str, path: str, notices: Notices) -> str:
    rules = engine.triggered(text, IMPORT_RULES)
    try:
        edits = engine.plan(text, rules, keep_lines=True).edits if rules else {}
    except (SyntaxError, RecursionError):
        return text
    for edit, rule in edits.items():
        if not notices.has_said(rule.visit.__name__):
            line = text.count("\n", 0, edit.start) + 1
            message = f"{path}:{line}: {rule.on_import}, here and in your other files"
            notices.say(rule.visit.__name__, message)
    return splice(text, edits) if edits else text


def _rewrite_cell(notices: Notices, lines: list[str]) -> list[str]:
    return _rewrite("".join(lines), "<cell>", notices).splitlines(keepends=True)


class _UserFinder:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        is_installed = path and not any(map(is_users_folder, map(str, path)))
        if is_installed or name.partition(".")[0] in NEVER_THE_USERS:
            return None
        spec = find_after(self, name, path)
        is_source = spec and type(spec.loader) is SourceFileLoader
        if spec and is_source and spec.origin and is_users_folder(os.path.dirname(spec.origin)):
            spec.loader = _UserLoader(name, spec.origin, self._notices)
        return spec


class _UserLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, notices: Notices) -> None:
        super().__init__(name, path)
        self._notices = notices

    def get_code(self, fullname: str) -> CodeType | None:
        return compile_file(self.path, self._notices) or super().get_code(fullname)


class _ScriptFinder:
    """Reaches the script of a child process, which is run and never imported.

    Both ``python script.py`` and ``runpy.run_path``, which ``mp.spawn`` uses, first ask the path
    hooks whether the script is an archive with a ``__main__``. For a script that needs rewriting,
    this says yes, and that ``__main__`` turns itself into the script.
    """

    def __init__(self, notices: Notices, path: str) -> None:
        is_script = isinstance(path, str) and (path.endswith(".py") or path in sys.argv[:1])
        code = is_script and os.path.isfile(path) and compile_file(path, notices)
        if not code:
            raise ImportError("not a script that needs rewriting", path=path)
        self._code = code
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        return ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        raise ImportError(f"{self._path} is a script, not a folder of modules")

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.become_script(globals())", __file__, "exec")

    def become_script(self, namespace: dict[str, object]) -> None:
        if _started_by_python():
            script.replace_first_on_path(os.path.dirname(os.path.realpath(self._path)))
        if self._path in sys.path:
            sys.path.remove(self._path)
        sys.path_importer_cache.pop(self._path, None)
        script.execute_file(self._code, self._path, namespace)


def _started_by_python() -> bool:
    """Whether Python itself ran the script. ``runpy.run_path`` leaves ``sys.path`` alone."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_name == "run_path":
            return False
    return True


def _forget_scripts() -> None:
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, _ScriptFinder):
            del sys.path_importer_cache[path]
