"""Restored names, cured calls and ``--as-torch``, against what the old releases gave."""

import json

import pytest

import apex_compat
from tests.legacy.recorded.programs import CHANGED, RESTORED, VALUES, run

RECORDED = json.loads(VALUES.read_text())


def assert_same(got, expected):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == (
            pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected
        )


def title(value):
    return value.strip().partition("\n")[0][:50]


@pytest.mark.parametrize("program", RESTORED, ids=title)
def test_what_raises_today_gives_its_old_result(program, installed, tmp_path):
    (expected,) = RECORDED[program].values()
    assert_same(run(program, tmp_path / "program.py"), expected)


@pytest.mark.parametrize("program", CHANGED, ids=title)
def test_as_torch_gives_each_releases_values_and_only_on_request(program):
    today = run(program)
    assert any(expected != today for expected in RECORDED[program].values())
    for release, expected in RECORDED[program].items():
        with apex_compat.install(as_torch=release):
            assert_same(run(program), expected)
    with apex_compat.install():
        assert run(program) == today
