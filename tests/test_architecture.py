"""The direction of imports, the use of torch's private names, and what importing may do."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import test_torch_private

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "apex_compat").rglob("*.py"))

# Top to bottom. A part may import from lower layers only, except that public packages share one.
PUBLIC = "public"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"_legacy"},
    {"migrate"},
    {PUBLIC},
    {"_forward", "_update"},
    {"_scope", "_kernels"},
    {"_torch_support"},
    {"_catalog", "_patches", "_policy", "_threads", "_torch_private"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(part):
    return part if part in RANK or part.startswith("_") else PUBLIC


def test_imports_run_one_way():
    upward = []
    for path in SOURCES:
        source = layer_of(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            if package == "apex_compat" and rest not in ("", "__version__"):
                target = layer_of(rest.partition(".")[0])
                if target != source and RANK[target] <= RANK[source]:
                    upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []


def circle_in(imports):
    """``imports`` has each module's imported names. Returns one circle of modules, or None."""

    def module_of(name):
        return name if name in imports or not name else module_of(name.rpartition(".")[0])

    graph = {
        module: {module_of(name) for name in names} - {module, ""}
        for module, names in imports.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]


def test_no_modules_import_each_other_even_late_or_for_types():
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES)
    imports = {
        name.removesuffix(".__init__"): [
            n for n in imports_of(path) if not n.endswith("__version__")
        ]
        for name, path in zip(names, SOURCES, strict=True)
    }
    assert circle_in(imports) is None
    imports["apex_compat._scope.sites"].append("apex_compat._scope.state.Scope")
    assert "apex_compat._scope.state" in circle_in(imports)


def test_the_update_side_knows_no_scope():
    updates = [path for path in SOURCES if path.parent.name == "_update"]
    assert updates and not [n for path in updates for n in imports_of(path) if "._scope" in n]


#: Python's own, and the torch internals that start with no underscore.
STANDARD = {"_fields", "_fields_", "_getframe", "_option_string_actions", "_replace", "_type_"}
UNMARKED = set(test_torch_private.UNMARKED) - {"apply"}


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else ""


def foreign_private_names(tree, ours):
    """Private attributes, of any object, that the package does not define itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = str(getattr(node.args[:2][-1], "value", ""))
        elif isinstance(node, ast.Attribute) and "private" not in ast.unparse(node.value):
            name = node.attr
        else:
            continue
        private = name.startswith("_") and not name.endswith("__") and not name.startswith("_amp")
        if name in UNMARKED or (private and name not in ours | STANDARD):
            yield name


def test_private_torch_names_stay_in_their_file():
    paths = [path for path in SOURCES if path.name != "_torch_private.py"]
    trees = {path: ast.parse(path.read_bytes()) for path in paths}
    ours = {name for tree in trees.values() for name in names_defined_in(tree)}
    found = [(p.name, name) for p in paths for name in foreign_private_names(trees[p], ours)]
    found += [
        (p.name, name) for p in paths for name in imports_of(p) if re.match(r"torch.*\._", name)
    ]
    assert found == []
    planted = ast.parse("ctx.to_save, module._modules, getattr(x, '_version'), torch._C._y")
    assert len(list(foreign_private_names(planted, ours))) == 5


IMPORT_EVERYTHING = """
import importlib, pkgutil, sys
import apex_compat
assert "torch" not in sys.modules
import torch, torch._dynamo, wrapt

def refuse(event, arguments):
    writes = event == "open" and isinstance(arguments[1], str) and set(arguments[1]) & set("wax+")
    if writes or event in ("subprocess.Popen", "os.mkdir", "ctypes.dlopen"):
        raise SystemExit(f"{event} {arguments[:2]}")

call = torch.nn.Module.__call__
sys.addaudithook(refuse)
assert apex_compat.amp.initialize and apex_compat.parallel.SyncBatchNorm
for module in pkgutil.walk_packages(apex_compat.__path__, "apex_compat."):
    importlib.import_module(module.name)
assert not torch.cuda.is_initialized()
assert torch.nn.Module.__call__ is call and not apex_compat._patches.MODELS
"""


@pytest.mark.slow
def test_importing_compiles_writes_and_starts_nothing():
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", IMPORT_EVERYTHING]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
