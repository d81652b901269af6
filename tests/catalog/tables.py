"""The docs' tables that come from the catalog. Run this module to write them again."""

import re
from pathlib import Path

from apex_compat._catalog import behaviours, hints
from apex_compat._catalog.libraries import LIBRARIES
from apex_compat._catalog.removed import MEMBERS, REMOVED, REMOVED_MODULES

DOCS = Path(__file__).parents[2] / "docs"


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def names():
    """By package, each last part once."""
    packages = {}
    for name in sorted([*REMOVED_MODULES, *REMOVED, *MEMBERS], key=str.lower):
        first, *rest = name.split(".")
        package = first if first in ("numpy", "PIL", "torch", "torchvision") else "Python"
        if not any(name.startswith(f"{module}.") for module in REMOVED_MODULES):
            is_plain_word = rest and rest[-1].isalpha() and rest[-1].islower()
            short = name if package == "Python" else ".".join(rest[-1 - bool(is_plain_word) :])
            short = "collections.Iterable` and its `kin" if first == "collections" else short
            packages.setdefault(package, {})[short] = None
    return [(package, code(found).replace("`kin`", "kin")) for package, found in packages.items()]


def library(row):
    gone = code(row.gone.split()[:2]) + " and others" * (len(row.gone.split()) > 2)
    return row.name, gone or row.what, row.edit or f"`{row.fix}`"


#: By page and heading row.
TABLES = {
    ("migration.md", "| Error | Cause | Fix |"): [row[:3] for row in hints.ERRORS],
    ("old-code.md", "| From | Restored |"): names(),
    ("old-code.md", "| Works again | The permanent fix |"): [
        *((cure.what, cure.fix) for cure in behaviours.CURES),
        *(
            (
                f"`{row.old}=` of `{row.targets[0].removesuffix('.__init__').split('.')[-1]}`"
                + " and others" * (len(row.targets) > 1),
                row.fix,
            )
            for row in behaviours.KEYWORDS
        ),
    ],
    ("old-code.md", "| Up to torch | Value |"): [
        (".".join(map(str, row.until)), row.what) for row in behaviours.CHANGES
    ],
    ("old-code.md", "| Library | Gone | Fix |"): list(map(library, LIBRARIES)),
}


def with_tables(page):
    text = (DOCS / page).read_text()
    for (where, heading), rows in TABLES.items():
        if where == page:
            lines = [heading, "|---" * len(rows[0]) + "|", *(f"| {' | '.join(r)} |" for r in rows)]
            old = re.search(rf"(?m)^{re.escape(heading)}\n(\|.*\n)*", text)
            text = text.replace(old[0], "\n".join(lines) + "\n")
    return text


if __name__ == "__main__":
    for page, _ in TABLES:
        (DOCS / page).write_text(with_tables(page))
