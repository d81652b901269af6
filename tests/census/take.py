"""Takes the census: which names and keywords of apex's day are missing today.

    OLD_PYTHON tests/census/take.py list > names.json          once for each old release
    NEW_PYTHON tests/census/take.py missing *.json > gone.txt  once for each new one
    sort -u gone*.txt > tests/census/gone.txt

The old releases are torch 1.4.0 with torchvision 0.5.0, and torch 1.7.1 with torchvision 0.8.2, on
Python 3.8 with numpy 1.19.5. The new ones are the oldest and the newest of `make versions`.

A line is a module, `module.name`, `module.Class.member` or `callable(keyword=)`. It ends in
"imported" if the name was defined in another module. What belongs to something that is itself
missing gets no line, and neither does a keyword of a compiled function, which has no signature.
`defaults` in place of `missing` prints the defaults that have changed.
This file runs on Python 3.8.
"""

import contextlib
import importlib
import inspect
import json
import pkgutil
import re
import sys
import warnings

PACKAGES = ("torch", "torchvision", "numpy")
#: Importing these runs a program or needs a package that training does not.
SKIPPED = re.compile(
    r"\.(__main__|setup|tests?|conftest|testing|distutils|f2py|doc|onnx\.symbolic\w*|contrib"
    r"|tensorboard|for_onnx|launch|bottleneck|benchmark|hipify|_pytesttester|lib\.lib\w+|lib\w+_\w+)\b"
)
#: Other packages' objects, which scripts took from these modules.
FOREIGN_BUT_USED = ("container_abcs", "int_classes", "string_classes")
ABSENT = object()


def load(name):
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(name)
    except Exception:
        return None


def modules(name):
    module = load(name)
    if module is not None:
        yield name, module
        for found in pkgutil.iter_modules(getattr(module, "__path__", []), name + "."):
            if not SKIPPED.search(found.name):
                yield from modules(found.name)


def keywords(value):
    """Each keyword with its default, or None if that cannot be told."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    found = {p.name: "" if p.default is p.empty else repr(p.default) for p in parameters}
    variable = {p.name: p.kind for p in parameters if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    found = {name: default for name, default in found.items() if name not in variable}
    if inspect.Parameter.VAR_KEYWORD in variable.values():
        found["**"] = ""
    return found


def home_of(value):
    """The module that defines a function or class. A constant has none."""
    if inspect.ismodule(value):
        return value.__name__
    return getattr(value, "__module__", None) if callable(value) else None


def census():
    """Each name, with its keywords if it is the shortest name of a function or class."""
    found, shortest = {}, {}
    for package in PACKAGES:
        for module_name, module in modules(package):
            found[module_name] = {"own": True}
            for name, value in list(vars(module).items()):
                home = home_of(value) or module_name
                foreign = not home.startswith(PACKAGES) and name not in FOREIGN_BUT_USED
                is_future = type(value).__module__ == "__future__"
                if name.startswith("__") or is_future or (foreign and module_name != package):
                    continue
                full = module_name + "." + name
                own = module_name == package or (home + ".").startswith(module_name + ".")
                found.setdefault(full, {"own": own or name in FOREIGN_BUT_USED})
                if callable(value) and not foreign:
                    shortest.setdefault(id(value), []).append(
                        ("._" in full, len(full), full, value)
                    )
    for *_, full, value in (min(names, key=lambda n: n[:3]) for names in shortest.values()):
        found[full]["keywords"] = keywords(value)
        if type(value).__name__ != "tensortype" and inspect.isclass(value):
            members = dir(value) if value.__name__ in ("Tensor", "ndarray") else vars(value)
            for member in (name for name in members if not name.startswith("__")):
                entry = found[full + "." + member] = {"own": True}
                if inspect.isroutine(getattr(value, member, None)):
                    entry["keywords"] = keywords(getattr(value, member))
    return found


def resolve(name):
    if "." not in name:
        return load(name)
    parent, _, attribute = name.rpartition(".")
    owner = (load(parent) if parent in sys.modules else None) or resolve(parent)
    try:
        value = getattr(owner, attribute)
    except Exception:
        value = (inspect.ismodule(owner) and load(name)) or ABSENT
    return ABSENT if owner is ABSENT or only_raises(value) else value


def only_raises(value):
    """torch keeps some removed functions, to raise an error that says so."""
    code = value.__code__ if inspect.isfunction(value) else None
    texts = [text for text in getattr(code, "co_consts", ()) if isinstance(text, str)]
    return bool(code) and not value.__doc__ and any("is now removed" in text for text in texts)


def compare(old, defaults):
    for name, entry in sorted(old.items()):
        value = resolve(name)
        if value is ABSENT:
            if not defaults and resolve(name.rpartition(".")[0]) is not ABSENT:
                yield name if entry["own"] else name + " imported"
            continue
        now = keywords(value) if entry.get("keywords") and callable(value) else None
        for keyword, default in entry["keywords"].items() if now is not None else ():
            if defaults and default and now.get(keyword, default) not in (default, ""):
                yield f"{name}({keyword}={default}) is now {now[keyword]}"
            elif not defaults and keyword not in (*now, "self", "**") and "**" not in now:
                yield f"{name}({keyword}=)"


def main(command, *files):
    warnings.simplefilter("ignore")
    if command == "list":
        json.dump(census(), sys.stdout)
        return
    for file in files:
        with open(file) as stream:
            print(*compare(json.load(stream), command == "defaults"), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
