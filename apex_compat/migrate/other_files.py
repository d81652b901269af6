"""Files that are not Python: shell scripts, lists of requirements and the sources of extensions."""

import re

from apex_compat.migrate.edits import Edit, Finding

__all__ = ["plan_extension", "plan_requirements", "plan_shell"]

_MULTIPROC = re.compile(r"(?<!\S)-m[\s\\^`]*['\"]?apex(?=\.parallel\.multiproc\b)")
_REPOSITORY = r"(?i:github\.com[/:]nvidia/apex)(?![\w-]|/(?:issues|blob|tree|pull))"
_INSTALL = re.compile(rf"{_REPOSITORY}|\binstall\b.*[ \t](?:nvidia-)?apex(?![\w./-])")
_REQUIREMENT = re.compile(
    rf"{_REPOSITORY}|egg=apex\b(?!-)|"
    r"(?:(?:(?<![^\r\n])[ \t-]*(?:[\w-]+::)?|[\[,][ \t]*(?=['\"]))['\"]?(?i:(?:nvidia[-_])?apex))"
    r"(?=[ \t]*(?:[=<>~!@;,#'\"\[\r\n]|\Z))"
)
_TH_HEADER = re.compile(r"#[ \t]*include[ \t]*[<\"]THC?/THC?(?:General|Blas|Tensor)?\.h")
_DEPENDENCY = "this installs apex: remove it, and depend on apex_compat instead"

Result = tuple[list[Edit], list[Finding]]


def plan_shell(text: str) -> Result:
    """Rewrite ``-m apex.parallel.multiproc``, and report commands that install apex."""
    ends = [match.end() for match in _MULTIPROC.finditer(text) if not _commented(text, match)]
    return [Edit(end, end, "_compat") for end in ends], _dependencies(text, _INSTALL)


def plan_requirements(text: str) -> Result:
    """Report apex among a project's dependencies."""
    return [], _dependencies(text, _REQUIREMENT)


def plan_extension(text: str) -> Result:
    """Report a C++ or CUDA source that is written against TH or THC."""
    include = _TH_HEADER.search(text)
    if not include:
        return [], []
    step = "use apex_compat.ops.dcn_v2" if "dcn_v2" in text else "port it to ATen and c10"
    message = f"this extension needs THC, which torch 1.11 removed, and will not build: {step}"
    return [], [Finding(include.start(), message)]


def _dependencies(text: str, pattern: re.Pattern[str]) -> list[Finding]:
    found = (match for match in pattern.finditer(text) if not _commented(text, match))
    lines = dict.fromkeys(_line_start(text, match.end()) for match in found)
    return [Finding(start, _DEPENDENCY) for start in lines]


def _line_start(text: str, offset: int) -> int:
    return max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)) + 1


def _commented(text: str, match: re.Match[str]) -> bool:
    return bool(re.search(r"(?:^|\s)#", text[_line_start(text, match.end()) : match.end()]))
