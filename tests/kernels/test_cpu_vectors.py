"""The vector code for CPUs other than this one."""

import platform
import subprocess

import pytest
import torch

from apex_compat._kernels import step, updates, vectors
from apex_compat._kernels.runtime import devices, toolchain
from apex_compat._kernels.runtime.cpu import CpuBackend
from apex_compat._kernels.runtime.source import CSRC, translation_unit

from . import test_step


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_conversions_without_hardware_support_are_exact(dtype, monkeypatch):
    monkeypatch.setitem(devices.backends, torch.device("cpu"), CpuBackend("baseline"))
    test_step.test_copy_converts_every_value_as_torch_does(dtype, "cpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_the_avx512_code_compiles():
    source = translation_unit(updates.FAMILY, updates.ADAM.entries, "cpu")
    command = [*toolchain.compiler(), *toolchain.flags("AVX512"), f"-I{CSRC}"]
    assembly = subprocess.check_output(
        [*command, "-S", "-xc++", "-", "-o-"], input=source, text=True
    )
    assert "zmm" in assembly


def test_results_do_not_depend_on_the_number_of_threads():
    values = [test_step.randn(300_001), test_step.randn(70_000)]
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(
                (vectors.squared_norms(values).tolist(), step.fingerprint(values).tolist())
            )
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]
    assert results[0][0] == pytest.approx([v.double().square().sum().item() for v in values], 1e-6)
