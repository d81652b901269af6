"""Gives scripts the ``--local_rank`` that launchers used to pass.

``torch.distributed.launch`` now passes ``--local-rank``, and torchrun only sets ``LOCAL_RANK``.
"""

import functools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from apex_compat._legacy.hooks import Hooks
from apex_compat._legacy.notices import Notices

__all__ = ["install"]

_OLD, _NEW = "--local_rank", "--local-rank"


def install(hooks: Hooks, notices: Notices) -> None:
    if "LOCAL_RANK" not in os.environ and not _has(sys.argv, _NEW):
        return
    hooks.when_imported("argparse", functools.partial(_patch_argparse, hooks, notices))
    # For click, absl and scripts that read sys.argv themselves.
    if _has(sys.argv, _NEW) and _knows_only_the_old_spelling(sys.argv[0]):
        hooks.callback(sys.argv.__setitem__, slice(None), sys.argv[:])
        sys.argv[:] = _respell(sys.argv, _NEW, _OLD)
        _announce(notices)


def _patch_argparse(hooks: Hooks, notices: Notices, argparse: ModuleType) -> None:
    original = argparse.ArgumentParser.parse_known_args

    @functools.wraps(original)
    def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        known = parser._option_string_actions
        given = list(sys.argv[1:] if args is None else args)
        adapted = given
        if _OLD in known and _NEW not in known:
            adapted = _respell(given, _NEW, _OLD)
            from_launcher = given == sys.argv[1:] and "TORCHELASTIC_RUN_ID" in os.environ
            if from_launcher and "LOCAL_RANK" in os.environ and not _has(adapted, _OLD):
                adapted = [f"{_OLD}={os.environ['LOCAL_RANK']}", *adapted]
            if adapted != given:
                _announce(notices)
        elif _NEW in known and _OLD not in known:
            adapted = _respell(given, _OLD, _NEW)
        return original(parser, adapted, namespace)

    hooks.patch(argparse.ArgumentParser, "parse_known_args", parse_known_args)


def _knows_only_the_old_spelling(script: str) -> bool:
    try:
        source = Path(script).read_bytes()
    except OSError:
        return False
    return bool(re.search(rb"['\"](--)?local_rank", source)) and b"local-rank" not in source


def _has(arguments: Sequence[str], flag: str) -> bool:
    return any(argument.partition("=")[0] == flag for argument in arguments)


def _respell(arguments: Sequence[str], old: str, new: str) -> list[str]:
    return [new + a.removeprefix(old) if a.partition("=")[0] == old else a for a in arguments]


def _announce(notices: Notices) -> None:
    notices.say(
        _OLD,
        f"restored {_OLD}, which launchers no longer pass: accept {_NEW} too, or read LOCAL_RANK",
    )
