"""The table of names against the package on one side, and the docs on the other."""

import importlib
import re
from pathlib import Path

import pytest

from apex_compat._catalog import names
from apex_compat._catalog.extensions import EXTENSIONS
from tests.cli.conftest import python  # noqa: F401

API = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")


def table(title):
    section = API.partition(f"## {title}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"(?m)^\| (.+?) \| (.+?) \|$", section.replace("`", ""))[1:])


def test_the_docs_list_exactly_the_table():
    provided = {module: ", ".join(listed) for module, listed in names.PROVIDED.items() if listed}
    assert table("Provided") == provided
    assert table("Left out") == names.LEFT_OUT
    assert table("Extension modules") == {name: row.ours for name, row in EXTENSIONS.items()}


@pytest.mark.parametrize("module", names.PROVIDED)
def test_every_provided_name_exists(module):
    ours = importlib.import_module(names.to_compat(module))
    assert [name for name in names.PROVIDED[module] if not hasattr(ours, name)] == []


@pytest.mark.parametrize("module", [name for name in names.PROVIDED if name.count(".") < 2])
def test_the_rewriter_knows_every_name_that_a_package_exports(module):
    exported = getattr(importlib.import_module(names.to_compat(module)), "__all__", ())
    assert [name for name in exported if names.unlisted(f"{module}.{name}")] == []


@pytest.mark.parametrize("module", [name for name in names.LEFT_OUT if name.startswith("apex.")])
def test_a_module_that_was_left_out_names_its_replacement(module):
    package, _, name = names.to_compat(module).rpartition(".")
    for statement in (f"import {package}.{name}.part", f"from {package} import {name}"):
        with pytest.raises(ModuleNotFoundError, match=re.escape(names.LEFT_OUT[module])):
            exec(statement)
    assert not hasattr(importlib.import_module(package), name)


def test_importing_the_package_alone_is_light_and_reaches_everything(python):  # noqa: F811
    reachable = [name for name in names.PROVIDED if not name.endswith("multiproc")]
    reachable = [name for name in reachable if not name.startswith("apex.contrib.optimizers.")]
    code = "import sys, apex_compat as apex; assert 'torch' not in sys.modules; "
    result = python("-c", code + "; ".join(reachable))
    assert result.returncode == 0, result.stderr
