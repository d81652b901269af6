"""What can be proved of the CUDA kernels without a GPU."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch

from apex_compat._kernels import deform, depthwise, softmax
from apex_compat._kernels.deform.launch import DIFFERENTIATE, SAMPLE
from apex_compat._kernels.diagnostics import families
from apex_compat._kernels.runtime import toolchain
from apex_compat._kernels.runtime.source import CSRC, translation_unit
from tests.emulator import checks

FAMILIES = [deform.FAMILY, depthwise.FAMILY, softmax.FAMILY]
KERNELS = [kernel for family in FAMILIES for kernel in family.kernels]


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
@pytest.mark.slow
def test_compiles_without_spills(family, capability):
    checks.assert_no_spills(family, capability)


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.slow
def test_sampling_moves_sixteen_bytes_at_a_time(capability):
    for entry, loads in ((SAMPLE.entries[0], 4), (DIFFERENTIATE.entries[0], 5)):
        for variant in entry.variants:
            ptx = checks.ptx_of(deform.FAMILY, entry, capability, variant)
            assert checks.wide_accesses(ptx, "ld") >= loads, entry.symbol(variant)
            assert checks.wide_accesses(ptx, "st") >= 1, entry.symbol(variant)


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.slow
def test_depthwise_loads_four_adjacent_channels_at_a_time(capability):
    for entry in (entry for entry in depthwise.FAMILY.entries if entry.only == "cuda"):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            ptx = checks.ptx_of(depthwise.FAMILY, entry, capability, (dtype, 4))
            assert checks.wide_accesses(ptx, "ld", 4 * dtype.itemsize) >= 10, (entry, dtype)
            assert not re.search(r"ld\.global(\.nc)?\.[ubf](16|32)", ptx), (entry, dtype)


@pytest.mark.parametrize("capability", checks.ARCHITECTURES)
@pytest.mark.slow
def test_softmax_moves_sixteen_bytes_at_a_time(capability):
    for entry, loads in zip(softmax.FAMILY.entries, (4, 8), strict=True):
        for variant in entry.variants:
            ptx = checks.ptx_of(softmax.FAMILY, entry, capability, variant)
            assert checks.wide_accesses(ptx, "ld") >= loads, entry.symbol(variant)
            assert checks.wide_accesses(ptx, "st") >= 4, entry.symbol(variant)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_has_no_data_race(kernel):
    checks.assert_no_races(kernel)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_the_softmax_compiles_for_avx512():
    source = translation_unit(softmax.FAMILY, softmax.FAMILY.entries, "cpu")
    command = [*toolchain.compiler(), *toolchain.flags("AVX512"), f"-I{CSRC}", "-S", "-xc++"]
    assert "zmm" in subprocess.check_output([*command, "-", "-o-"], input=source, text=True)


def test_doctor_finds_each_family():
    assert set(FAMILIES) <= set(families())


@pytest.mark.slow
def test_clean_under_asan_and_ubsan():
    files = (Path(__file__).with_name(name) for name in ("test_kernels.py", "test_softmax.py"))
    checks.run_sanitized(*files, "-k", "cpp or emulator")
