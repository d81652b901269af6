"""What can be proved of the CUDA kernels without a GPU."""

import itertools
from pathlib import Path

import pytest
import torch

from apex_compat._kernels import step, updates
from apex_compat._kernels.diagnostics import families
from apex_compat._kernels.lists import ListKernel
from apex_compat._kernels.lists.samples import sample
from tests.emulator import checks
from tests.emulator.backend import emulated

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
def test_rules_move_four_floats_or_four_halves_at_a_time(capability):
    for kernel, size in itertools.product(RULES, (16, 8)):
        ptx = checks.ptx_of(kernel.family, kernel.entries[1], capability)
        assert checks.wide_accesses(ptx, "ld", size) >= len(kernel.rule.reads), kernel.name
        assert checks.wide_accesses(ptx, "st", size) >= len(kernel.rule.writes), kernel.name


@pytest.mark.parametrize("kernel", RULES, ids=by_name)
def test_each_access_of_a_warp_fills_whole_sectors(kernel):
    rule, dtypes = kernel.rule, [torch.float32, torch.float16, torch.bfloat16]
    columns, call = sample(rule, torch.device("cpu"), [5120] * 3, dtypes)
    if "now" in call.args:  # or else unedited rows would be passed over
        call.args["now"] = call.args["before"] + 1
    with emulated() as backend:
        kernel.choose(backend.device)  # its first-use check must not count
    with emulated(count_sectors=True) as backend:
        kernel.apply(*columns, **call.args)
    moved = sum(
        t.nbytes for slot in rule.reads + rule.writes for t in columns[slot] if t is not None
    )
    assert backend.controls.sector_bytes == backend.controls.vector_bytes == moved


def test_the_emulator_sees_a_sector_that_is_half_used():
    shifted = torch.ones(132)[4:]  # one warp's access, 16 bytes past the start of a sector
    with emulated():
        step.fingerprint([shifted])
    with emulated(count_sectors=True) as backend:
        step.fingerprint([shifted])
    assert (backend.controls.vector_bytes, backend.controls.sector_bytes) == (512, 544)


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.slow
def test_each_optimizer_fits_in_64_registers(capability):
    for kernel in updates.FAMILY.kernels:
        assert checks.registers(updates.FAMILY, kernel.entries[1], capability) <= 64, kernel.name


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
