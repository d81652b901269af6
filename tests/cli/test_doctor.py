import re

import pytest
import torch

from apex_compat._kernels import KernelCheck, self_check
from apex_compat.cli import main


def test_every_kernel_is_checked_and_a_conflict_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "apex/amp").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert f"NVIDIA's apex at {tmp_path / 'apex'}" in printed
    for check in self_check("cpu"):
        assert re.search(rf"{re.escape(check.name)} +ok  compiled", printed)


def test_the_benchmark_compares_each_kernel_with_plain_torch(monkeypatch, capsys):
    monkeypatch.setattr(KernelCheck, "time", lambda check: (0.002, 0.005))
    assert main(["doctor", "--benchmark"]) == 0
    assert re.search(r"2\.000 ms, plain torch +5\.000 ms +2\.5x", capsys.readouterr().out)


@pytest.mark.slow
def test_a_failure_comes_with_its_cause_and_its_fix(warm_python, tmp_path):
    broken = {"CXX": "no-such-compiler", "APEX_COMPAT_CACHE": str(tmp_path)}
    result = warm_python("-m", "apex_compat", "doctor", **broken)
    assert result.returncode == 1
    assert result.stdout.count("Cause: CXX is 'no-such-compiler'") == 1
    assert "Fix: Install g++" in result.stdout
