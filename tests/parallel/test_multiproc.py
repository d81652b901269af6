import os
import signal
import subprocess
import sys

import pytest
import torch

from apex_compat.parallel import multiproc

ECHO = "import sys; print(*sys.argv[1:])"

# Rank 1 ends in the given way once rank 0, which would run for a minute, has written its pid.
ONE_RANK_ENDS = """
import os, pathlib, signal, sys, time
if sys.argv[-1] == "0":
    {first}
    pathlib.Path("pid.new").write_text(str(os.getpid()))
    os.rename("pid.new", "pid")
    time.sleep(60)
    pathlib.Path("survived").touch()
else:
    while not os.path.exists("pid"):
        time.sleep(0.01)
    {second}
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "script.py"


def assert_rank_0_was_ended(folder):
    assert not (folder / "survived").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("given", "received"),
    [
        ("--world-size 2 -x", "--world-size 2 -x --rank {}"),
        ("--world-size=2 --rank=7", "--world-size=2 --rank={}"),
        ("--rank 7", "--rank {} --world-size 2"),
    ],
)
def test_each_rank_gets_its_arguments_and_its_log(script, capfd, monkeypatch, given, received):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    script.write_text(ECHO)
    log = script.with_name("GPU_1.log")
    log.write_text("from an earlier run\n" * 5)
    assert multiproc.main([script.name, *given.split()]) == 0
    assert received.format(0) in capfd.readouterr().out.splitlines()
    assert log.read_text() == received.format(1) + "\n"


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("pass", "os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", "sys.exit(3)", 3),
    ],
)
def test_a_dead_rank_ends_the_others(script, capfd, monkeypatch, first, second, status):
    monkeypatch.setattr(multiproc, "_GRACE_SECONDS", 0.2)
    script.write_text(ONE_RANK_ENDS.format(first=first, second=second))
    assert multiproc.main([script.name, "--world-size", "2"]) == status
    assert "rank 1" in capfd.readouterr().err
    assert_rank_0_was_ended(script.parent)


def test_terminating_the_launcher_ends_the_ranks(script):
    script.write_text(
        ONE_RANK_ENDS.format(first="pass", second="os.kill(os.getppid(), signal.SIGTERM)")
    )
    command = [sys.executable, "-m", multiproc.__name__, script.name, "--world-size", "2"]
    assert subprocess.run(command, timeout=50).returncode == 128 + signal.SIGTERM
    assert_rank_0_was_ended(script.parent)


@pytest.mark.parametrize(
    ("given", "message"),
    [("", "no GPU"), ("--world-size 0", "got '0'"), ("--world-size", "got ''")],
)
def test_without_a_usable_world_size_nothing_starts(script, capfd, monkeypatch, given, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert multiproc.main([script.name, *given.split()]) == 2
    assert message in capfd.readouterr().err
    assert not list(script.parent.iterdir())
