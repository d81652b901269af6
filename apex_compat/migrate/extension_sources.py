"""C++ and CUDA sources that no longer build against torch."""

import functools
import re
from pathlib import Path

from apex_compat._catalog.extensions import STAND_INS
from apex_compat.migrate.edits import Edit, Finding, Kind

__all__ = ["SUFFIXES", "plan"]

SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_SOURCE_FOLDERS = {"cpu", "csrc", "cuda", "include", "src"}
_NOT_CODE = re.compile(r'"(?:[^"\\\n]|\\.)*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
#: Each pattern, with the cause and the edit. A file's first match of each is reported.
_FAULTS = {
    r"#[ \t]*include[ \t]*[<\"]THC?/THC?(?:General|Blas|Tensor)?\.h": (
        "needs THC, which torch 1.11 removed",
        "port it to ATen and c10",
    ),
    r"\bAT_CHECK\s*\(": ("uses AT_CHECK, which torch 1.5 removed", "write TORCH_CHECK"),
    r"\bAT_DISPATCH_\w+\s*\([^\"();]*(?:\(\)[^\"();]*)*\.type\(\)\s*,": (
        "dispatches on .type()",
        "write .scalar_type()",
    ),
}


def plan(text: str, path: Path) -> tuple[list[Edit], list[Finding]]:
    code = _NOT_CODE.sub(lambda match: " " * len(match[1]) if match[1] else match[0], text)
    findings = []
    for pattern, (cause, edit) in _FAULTS.items():
        match = re.search(pattern, code)
        if match and not ("AT_CHECK" in match[0] and re.search(r"define\s+AT_CHECK", code)):
            ours = _stand_in(_root(path.absolute()))
            step = f"do not build it, since {ours} stands in for it" if ours else edit
            message = f"this extension {cause}, and will not build: {step}"
            findings.append(
                Finding(match.start(), message, Kind.RESTORED if ours else Kind.EXTENSION)
            )
    return [], findings


def _root(path: Path) -> Path:
    """The folder that holds all the sources of this file's extension."""
    folder = path.parent
    while folder.parent.name in _SOURCE_FOLDERS and folder.name not in ("csrc", "src"):
        folder = folder.parent
    return folder


@functools.cache
def _stand_in(folder: Path) -> str | None:
    """Our module for the extension whose bindings are in this folder."""
    files = (
        file for file in sorted(folder.glob("*")) if file.suffix in SUFFIXES and file.is_file()
    )
    try:
        text = b"\n".join(file.read_bytes() for file in files)
    except OSError:
        return None
    rows = [row for row in STAND_INS.values() if row.ours.startswith("apex_compat.ops.")]
    for row in sorted(rows, key=lambda row: not row.functions):  # `_C` binds the others' too
        evidence = row.home.evidence if row.home and row.functions else None
        if row.marker in text and (not evidence or re.search(evidence, text)):
            return row.ours
    return None
