"""``--report``: ``amp.report()`` when the process ends."""

import importlib
import os
import sys

from apex_compat._legacy.notices import Notices

__all__ = ["checked_path", "give"]


def checked_path(path: str | os.PathLike[str]) -> str:
    """The absolute path of the report. A bad one fails now, and not after the training."""
    absolute = os.path.abspath(path)
    if os.path.isdir(absolute):
        raise ValueError(f"the report's path {absolute!r} is a folder: name a file in it")
    if not os.access(os.path.dirname(absolute), os.W_OK):
        raise ValueError(
            f"the report cannot be saved as {absolute!r}: its folder is missing or read-only"
        )
    return absolute


def give(destination: bool | str, notices: Notices, is_first_process: bool) -> None:
    """Print the report, and save it if ``destination`` is a path.

    Launchers and data workers have nothing to report, and of several ranks only the first does.
    """
    sites = sys.modules.get("apex_compat._scope.sites")
    used = "apex_compat.amp" in sys.modules or (sites and sites.log.repairs)
    report = importlib.import_module("apex_compat.amp").report() if used else None
    if not report or not (report.opt_level or report.steps or report.repairs):
        if is_first_process:
            notices.say(
                "report", "no report, because amp was never enabled and nothing was repaired"
            )
    elif os.environ.get("RANK", "0") == "0" and notices.claim("report"):
        print(report, file=sys.stderr)
        if isinstance(destination, str):
            report.save(destination)
            print(f"apex_compat: saved the report as {destination}", file=sys.stderr)
