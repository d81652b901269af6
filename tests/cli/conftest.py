import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def environment(**extra):
    """For child processes, which must find this checkout even where it is not installed."""
    search_path = [extra.pop("PYTHONPATH", ""), os.environ.get("PYTHONPATH", ""), str(ROOT)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path)), **extra}


@pytest.fixture
def python(tmp_path):
    """Runs a new Python in ``tmp_path``."""

    def run(*arguments, cwd=tmp_path, input="", **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=environment(**variables),
            input=input,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture(scope="session")
def _warm_parent():
    with subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("warm_parent.py"))],
        env=environment(OMP_NUM_THREADS="1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        yield parent


@pytest.fixture
def warm_python(_warm_parent, tmp_path, tmp_path_factory):
    """Like `python`, for a script or ``-m``, but forked from a process that has imported torch."""

    def run(*arguments, cwd=tmp_path, **variables):
        output = tmp_path_factory.mktemp("output")
        request = [list(map(str, arguments)), str(cwd), variables, str(output)]
        print(json.dumps(request), file=_warm_parent.stdin, flush=True)
        status = int(_warm_parent.stdout.readline())
        streams = ((output / name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, status, *streams)

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a file below ``tmp_path``."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write
