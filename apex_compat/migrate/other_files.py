"""Shell scripts and lists of requirements."""

import re

from apex_compat.migrate.edits import Edit, Finding

__all__ = ["plan_requirements", "plan_shell"]

_MULTIPROC = re.compile(r"(?<!\S)-m[\s\\^`]*['\"]?apex(?=\.parallel\.multiproc\b)")
_REPOSITORY = r"(?i:github\.com[/:]nvidia/apex)(?![\w-]|/(?:issues|blob|tree|pull))"
_INSTALL = re.compile(rf"{_REPOSITORY}|\binstall\b.*[ \t](?:nvidia-)?apex(?![\w./-])")
_REQUIREMENT = re.compile(
    rf"{_REPOSITORY}|egg=apex\b(?!-)|"
    r"(?:(?:(?<![^\r\n])[ \t-]*(?:[\w-]+::)?|[\[,][ \t]*(?=['\"]))['\"]?(?i:(?:nvidia[-_])?apex))"
    r"(?=[ \t]*(?:[=<>~!@;,#'\"\[\r\n]|\Z))"
)
_DEPENDENCY = "this installs apex: remove it, and depend on apex_compat instead"

Result = tuple[list[Edit], list[Finding]]


def plan_shell(text: str) -> Result:
    """Rewrite ``-m apex.parallel.multiproc``, and report commands that install apex."""
    ends = [match.end() for match in _MULTIPROC.finditer(text) if not _commented(text, match)]
    return [Edit(end, end, "_compat") for end in ends], _dependencies(text, _INSTALL)


def plan_requirements(text: str) -> Result:
    """Report apex among a project's dependencies."""
    return [], _dependencies(text, _REQUIREMENT)


def _dependencies(text: str, pattern: re.Pattern[str]) -> list[Finding]:
    found = (match for match in pattern.finditer(text) if not _commented(text, match))
    lines = dict.fromkeys(_line_start(text, match.end()) for match in found)
    return [Finding(start, _DEPENDENCY) for start in lines]


def _line_start(text: str, offset: int) -> int:
    return max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)) + 1


def _commented(text: str, match: re.Match[str]) -> bool:
    return bool(re.search(r"(?:^|\s)#", text[_line_start(text, match.end()) : match.end()]))
