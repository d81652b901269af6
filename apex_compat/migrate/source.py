"""Python text with its syntax tree, and the way from one to the other."""

import ast
import bisect
import re
import sys
import warnings
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from apex_compat.migrate.edits import Edit

__all__ = ["ASYNC_STAND_IN", "Source", "parse"]

#: ``async=`` no longer parses, so the parser sees this name, of the same length, in its place.
ASYNC_STAND_IN = "_sync"

_T = TypeVar("_T")
_ASYNC_ARGUMENT = re.compile(r"async(?<!\wasync)(?=\s*=[^=])")
_COMMA = re.compile(r"(?:[\s\\)]|#[^\r\n]*[\r\n])*(,(?:[ \t]+(?![ \t#]))?)")
_REST_IS_EMPTY = re.compile(r",?[ \t]*[\r\n]")
_EVERY_LINE = re.compile(r"\A|(?<=[\r\n])")
#: A search for one name skips most of a file. For many names, one walk over all of it is quicker.
_SEARCHES_BEFORE_AN_INDEX = 16
_LINE_END = re.compile(r"\r\n|\r|\n")


def parse(text: str) -> ast.Module:
    """Parse without warnings, keeping every position. Raises SyntaxError."""
    text = _ASYNC_ARGUMENT.sub(ASYNC_STAND_IN, text).replace("\r\n", "\n").replace("\r", "\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except (ValueError, RecursionError, MemoryError) as error:  # null bytes, deep nesting
            raise SyntaxError(str(error) or "nested too deeply") from error


class Source:
    """One module's text. Offsets count its characters, with line ends as they are in the file.

    Attributes:
        keep_lines: whether no edit may add a line, as under ``run``, whose tracebacks must be true.
    """

    def __init__(self, text: str, path: Path | None = None, keep_lines: bool = False) -> None:
        self.text = text
        self.keep_lines = keep_lines
        self._known: dict[Hashable, Any] = {}
        self.path = path
        self.tree = parse(text)
        self._line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
        self._searches = 0
        self._parents: dict[ast.AST, ast.AST] = {}
        self._children: dict[ast.AST, list[tuple[int, int, ast.AST]]] = {}

    def once(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Remember an answer, so that a file with many like calls takes linear time."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]  # type: ignore[no-any-return]

    def line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column: int) -> int:
        # The parser counts columns in UTF-8 bytes.
        start = self._line_starts[line - 1]
        return start + len(self.text[start : start + column].encode()[:column].decode())

    def text_of(self, node: ast.AST) -> str:
        return self.text[self.start(node) : self.end(node)]

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def insert_after(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.end(node), self.end(node), text)

    def rename(self, node: ast.Attribute, name: str) -> Edit:
        """Replace only what follows the last dot."""
        return Edit(self.end(node) - len(node.attr), self.end(node), name)

    def is_bare(self, argument: ast.AST) -> bool:
        """Whether an argument, other than the first, has no brackets of its own."""
        end = self.start(argument)
        while end and self.text[end - 1].isspace():
            end -= 1
        return isinstance(argument, ast.keyword) or self.text.endswith(",", 0, end)

    def remove_items(self, items: Sequence[ast.AST], unwanted: Container[ast.AST]) -> list[Edit]:
        """Remove some of a list of arguments or imported names, with their commas.

        Line ends and comments between the items stay, so that no line moves.
        """
        last_kept = max(index for index, item in enumerate(items) if item not in unwanted)
        has_final_comma = self.text[self.end(items[-1]) :].lstrip(" \t").startswith(",")
        edits = []
        for index, item in enumerate(items):
            if item in unwanted:
                comma_follows = index < last_kept or has_final_comma
                comma = _COMMA.match(self.text, self.end(items[index - (not comma_follows)]))
                assert comma, "items are separated by commas"
                start, end = self.start(item), self.end(item)
                indent = self._indent(item)
                if not indent.strip() and _REST_IS_EMPTY.match(self.text, end):
                    start -= len(indent)
                line_ends = "".join(_LINE_END.findall(self.text, start, end))
                edits += [Edit(start, end, line_ends), Edit(*comma.span(1), "")]
        return edits

    def _indent(self, node: Any) -> str:
        """All that precedes a node on its line."""
        return self.text[self._line_starts[node.lineno - 1] : self.start(node)]

    def separator(self, statement: ast.stmt) -> str:
        """What goes between ``statement`` and a new statement beside it."""
        indent = self._indent(statement)
        continued = self.text.endswith(
            ("\\\n", "\\\r\n", "\\\r"), 0, self._line_starts[statement.lineno - 1]
        )
        if self.keep_lines or continued or indent.strip():
            return "; "
        line_end = _LINE_END.search(self.text, self.start(statement)) or _LINE_END.search(self.text)
        return (line_end[0] if line_end else "\n") + indent

    def near(self, pattern: re.Pattern[str]) -> Iterator[ast.AST]:
        """The nodes that span a line on which ``pattern`` matches, parents first.

        Most of a file matters to no rule, and skipping it is what makes a large tree quick.
        """
        lines = sorted({self.line_at(match.start()) for match in pattern.finditer(self.text)})
        pending: list[ast.AST] = [self.tree]
        lines.append(sys.maxsize)
        while pending:
            node = pending.pop()
            for first, last, child in self._children.get(node) or self._open(node):
                if lines[bisect.bisect_left(lines, first)] <= last:
                    pending.append(child)
            yield node

    def _open(self, node: ast.AST) -> list[tuple[int, int, ast.AST]]:
        """Each child with its first and last line, in reverse order."""
        children = [child for child in ast.iter_child_nodes(node) if child._fields]
        self._parents.update(dict.fromkeys(children, node))
        self._children[node] = [(*_lines_of(child), child) for child in reversed(children)]
        return self._children[node]

    def mentions(self, name: str) -> Iterator[ast.AST]:
        """The nodes on the lines where the identifier ``name`` occurs."""
        return self.near(re.compile(rf"{name}\b(?<!\w{name})"))

    def parent(self, node: ast.AST) -> ast.AST | None:
        """The parent of a node that came from `near`, or of one of its children."""
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def nodes_with(self, name: str) -> list[ast.AST]:
        """The nodes that bind or read ``name``, in any scope."""
        return self.once("names", self._index_names).get(name, [])

    def _index_names(self) -> dict[str, list[ast.AST]]:
        index: dict[str, list[ast.AST]] = {}
        for node in self.near(_EVERY_LINE):
            if name := getattr(node, "id", None) or bound_by(node):
                index.setdefault(name, []).append(node)
        return index

    def binders(self, name: str) -> list[ast.AST]:
        """The nodes that bind ``name``, in any scope."""
        self._searches += 1
        if self._searches > _SEARCHES_BEFORE_AN_INDEX:
            return [node for node in self.nodes_with(name) if bound_by(node)]
        # `torch.` is on most lines of a model, and binds a name only in an import.
        pattern = re.compile(rf"{name}\b(?<!\w{name})(?!\.)|import\b")
        return [node for node in self.near(pattern) if bound_by(node) == name]


def bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return node.name
    return None


def _lines_of(node: Any) -> tuple[int, int]:
    if not hasattr(node, "lineno"):
        return 0, sys.maxsize  # comprehensions and the like have parts but no position
    decorators = getattr(node, "decorator_list", None)
    return (decorators[0] if decorators else node).lineno, node.end_lineno
