"""``apex`` as a second name for ``apex_compat``, with one module object at every depth."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from apex_compat._catalog import absent, names
from apex_compat._legacy.hooks import Hooks, SearchPath, find_after
from apex_compat._legacy.notices import Notices

__all__ = ["alias_spec", "describe", "forget_aliases", "give_name", "install"]

#: apex kept this version number for its whole life.
_METADATA = "Metadata-Version: 2.1\nName: apex\nVersion: 0.1\nSummary: Served by apex_compat\n"


def install(hooks: Hooks, notices: Notices) -> None:
    imported = {
        name: sys.modules.pop(name)
        for name, module in list(sys.modules.items())
        if names.to_compat(name) and module is not None
    }
    if "apex" in imported:
        notices.say(
            "apex",
            "another apex was imported before install(). Code that already holds it keeps it: "
            "call install() first.",
        )
    hooks.callback(sys.modules.update, imported)
    hooks.callback(forget_aliases)
    hooks.add_finder(_ApexFinder(notices))


def forget_aliases() -> None:
    """Remove every entry of ``sys.modules`` that gives one of our modules another name."""
    for name, module in list(sys.modules.items()):
        # Not getattr, which would wake other packages' lazy modules.
        real = vars(module).get("__name__", "") if type(module) is ModuleType else ""
        ours = real.partition(".")[0] == "apex_compat"
        if ours and name.partition(".")[0] not in ("apex_compat", "__main__", "__mp_main__"):
            del sys.modules[name]


def alias_spec(name: str, real_name: str) -> ModuleSpec | None:
    """A spec whose import makes ``name`` refer to the module ``real_name``."""
    real = importlib.util.find_spec(real_name)
    if real is None:
        return None
    spec = ModuleSpec(name, _AliasLoader(real), origin=real.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations = real.submodule_search_locations
    spec.has_location = real.has_location
    return spec


def give_name(alias: str, real: str) -> None:
    """Import the module ``real``, and enter it in ``sys.modules`` as ``alias`` too."""
    sys.modules[alias] = importlib.import_module(real)
    # A first import of a submodule also sets it on its package, which would replace an object of
    # the same name there, such as `amp._amp_state`. So those loaded by now are named too.
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{real}."):
            sys.modules.setdefault(alias + name.removeprefix(real), module)


def describe(spec: ModuleSpec) -> str:
    """Which of the packages called apex this is, and where."""
    folder = next(iter(spec.submodule_search_locations or ()), None)
    if not folder:
        return f"an unrelated module called apex at {spec.origin}"
    parts = ("amp", "multi_tensor_apply", os.path.join("apex", "multi_tensor_apply"))
    if any(os.path.isdir(os.path.join(folder, part)) for part in parts):
        return f"NVIDIA's apex at {folder}"
    return f"an unrelated package called apex at {folder}"


class _ApexFinder:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices

    def find_spec(self, name: str, path: SearchPath, target: object = None) -> ModuleSpec | None:
        real_name = names.to_compat(name)
        if not real_name:
            return None
        if name == "apex" and (other := find_after(self, name, path)):
            self._notices.say(
                "apex", f"`import apex` gives apex_compat, shadowing {describe(other)}"
            )
        absent.refuse_if_left_out(name)
        return alias_spec(name, real_name)

    def find_distributions(self, context: Any = None) -> Iterator[object]:
        """Answer ``importlib.metadata`` when it asks for apex, but stay out of its listings."""
        if (getattr(context, "name", None) or "").lower() != "apex":
            return
        from importlib.metadata import Distribution
        from pathlib import Path

        class Apex(Distribution):
            def read_text(self, filename: str) -> str | None:
                return _METADATA if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Path:
                return Path(__file__).parents[2] / path

        yield Apex()


class _AliasLoader:
    def __init__(self, real: ModuleSpec) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        """The blank module is only a placeholder. Returning ours would overwrite its spec."""

    def exec_module(self, placeholder: ModuleType) -> None:
        give_name(placeholder.__name__, self._real.name)

    def get_code(self, name: str) -> CodeType:
        """For ``python -m apex.parallel.multiproc``."""
        return self._real.loader.get_code(self._real.name)  # type: ignore[union-attr]
