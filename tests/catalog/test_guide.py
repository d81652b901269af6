"""The messages that the migration guide quotes are the ones in the code."""

import ast
import functools
import re
from pathlib import Path

import pytest

from tests.catalog import tables

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/migration.md").read_text("utf-8")
MESSAGES = re.findall(r"(?m)^\| `(.+?)` \|", GUIDE.split("| Message |")[1].split("\n## ")[0])


@functools.cache
def strings_of_the_package():
    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("apex_compat/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    return [text(node) for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]


def text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(map(text, node.values))
    return str(node.value) if isinstance(node, ast.Constant) else "?"


@pytest.mark.parametrize("message", MESSAGES)
def test_a_quoted_message_is_in_the_code(message):
    pattern = re.compile(".*".join(re.escape(part.strip()) for part in message.split("...")))
    assert any(map(pattern.search, strings_of_the_package()))


@pytest.mark.parametrize("page", sorted({page for page, _ in tables.TABLES}))
def test_the_tables_are_those_of_the_catalog(page):
    assert (tables.DOCS / page).read_text("utf-8") == tables.with_tables(page)
