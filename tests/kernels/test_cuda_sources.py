"""What can be proved of the CUDA kernels without a GPU."""

from pathlib import Path

import pytest

from apex_compat._kernels import step
from apex_compat._kernels.diagnostics import families
from apex_compat._kernels.lists import ListKernel
from tests.emulator import checks

from .test_rules import RULES

#: The families of list kernels. Each other family has these checks among its own tests.
FAMILIES = [family for family in families() if isinstance(family.kernels[0], ListKernel)]
KERNELS = [kernel for family in FAMILIES for kernel in family.kernels]


def by_name(thing):
    return thing.name


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.parametrize("family", FAMILIES, ids=by_name)
@pytest.mark.slow
def test_compiles_without_spills(family, capability):
    checks.assert_no_spills(family, capability)


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.slow
def test_rules_move_sixteen_bytes_at_a_time(capability):
    for kernel in RULES:
        ptx = checks.ptx_of(kernel.family, kernel.entries[1], capability)
        assert checks.wide_accesses(ptx, "ld") >= 2 * len(kernel.rule.reads), kernel.name
        assert checks.wide_accesses(ptx, "st") >= 2 * len(kernel.rule.writes), kernel.name


@pytest.mark.slow
def test_unscaling_rounds_the_product_before_the_sum():
    ptx = checks.ptx_of(step.FAMILY, step.UNSCALE.entries[1], 80)
    assert "mul.rn.f32" in ptx
    assert "fma." not in ptx


@pytest.mark.parametrize("kernel", KERNELS, ids=by_name)
def test_has_no_data_race(kernel):
    checks.assert_no_races(kernel)


@pytest.mark.slow
def test_clean_under_asan_and_ubsan():
    tests = Path(__file__).parents[1]
    checks.run_sanitized(
        tests / "kernels/test_rules.py",
        tests / "emulator/test_planted_bugs.py::test_the_sanitizers_stop_a_bad_access",
        "-k",
        "not torch and not (thousand and cpp)",
    )
