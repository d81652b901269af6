"""The direction of imports, the use of torch's private names, and what importing may do."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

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
    {"_kernels"},
    {"_catalog", "_patches", "_policy", "_torch_private"},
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


def is_private(dotted):
    private = (p for p in dotted.split(".") if p.startswith("_") and not p.endswith("__"))
    return dotted.startswith("torch.") and any(not p.startswith("_foreach_") for p in private)


def test_private_torch_names_stay_in_their_file():
    found = []
    for path in SOURCES:
        if path.name != "_torch_private.py":
            nodes = ast.walk(ast.parse(path.read_bytes()))
            used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
            found += [(path.name, name) for name in (*imports_of(path), *used) if is_private(name)]
    assert found == []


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
assert torch.nn.Module.__call__ is call and not apex_compat._patches._undo
"""


def test_importing_compiles_writes_and_starts_nothing():
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", IMPORT_EVERYTHING]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
