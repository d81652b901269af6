"""The user's own modules, which can have the same name as one that this package replaces."""

from pathlib import Path

from apex_compat._catalog.extensions import EXTENSIONS

__all__ = ["module_beside", "our_extension"]


def module_beside(path: Path | None, name: str) -> Path | None:
    """The file of a module ``name`` beside ``path``, or beside a package that holds it."""
    for folder in path.absolute().parents if path else ():
        for candidate in (folder / f"{name}.py", folder / name / "__init__.py"):
            if candidate.is_file():
                return candidate
        if not (folder / "__init__.py").is_file():
            break
    return None


def our_extension(path: Path | None, name: str) -> str | None:
    """Our module for the bare name ``name``, unless the user has another module of that name."""
    extension = EXTENSIONS.get(name)
    if not extension:
        return None
    own = module_beside(path, name)
    return None if own and not extension.replaces(own) else extension.ours
