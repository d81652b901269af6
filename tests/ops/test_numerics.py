"""Precision, repeatability and size."""

import pytest
import torch

from apex_compat import _kernels
from apex_compat._kernels.deform import convolution
from apex_compat._kernels.runtime import devices
from apex_compat._kernels.runtime.cpu import CpuBackend
from benchmarks.memory import peak_bytes
from tests.emulator.backend import emulated

from .reference import (
    DTYPES,
    LAYOUTS,
    Deform,
    Depthwise,
    assert_agree,
    assert_matches,
    deterministic,
    expected,
    leaves,
    relative_error,
    results,
)

CPU = torch.device("cpu")
PAIR = [Deform(size=(12, 11), per_group=12), Depthwise(size=(3, 12, 19), channels=11)]
CASES = pytest.mark.parametrize("case", PAIR, ids=["deform", "depthwise"])


@pytest.mark.parametrize(
    "case",
    [
        Deform(size=(256, 256), batch=1, groups=1, per_group=1, outputs=2),
        Deform(size=(8, 8), groups=1, per_group=64, outputs=64),
        Depthwise(size=(2, 256, 256), batch=1, channels=1),
    ],
    ids=["deform 256x256", "deform 64 channels", "depthwise 256x256"],
)
def test_fp16_is_within_2e_3_of_fp64(native_device, case):
    tensors = leaves(case.tensors(), native_device, torch.half)
    with deterministic(isinstance(case, Depthwise)):
        got = results(case.ours, tensors)
    assert max(map(relative_error, got, expected(case, tensors))) < 2e-3


@pytest.mark.parametrize("kind", [Deform, Depthwise])
def test_an_fp32_weight_gets_a_gradient_beyond_the_range_of_fp16(kernel_device, kind):
    case = kind()
    first, *rest = (tensor.abs() for tensor in case.tensors())
    tensors = [*leaves([first * 50], kernel_device, torch.half), *leaves(rest, kernel_device)]
    grad = torch.full(case.ours(*tensors).shape, 2048.0)
    with deterministic():
        got = results(case.ours, tensors, grad)[-2:]
    assert got[0].max() > 65504
    assert_agree(
        got, results(case.reference, leaves(tensors, CPU, torch.double), grad)[-2:], torch.half
    )


@CASES
def test_cpu_kernels_give_the_same_bits_on_any_number_of_threads(case):
    tensors, before, runs = leaves(case.tensors()), torch.get_num_threads(), []
    if isinstance(case, Deform):
        # Products with these are exact, so the matrix library's own threads cannot matter.
        tensors[3] = torch.eye(case.outputs, tensors[3][0].numel()).view_as(tensors[3])
        tensors[4] = tensors[4].detach()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(results(case.ours, tensors))
    finally:
        torch.set_num_threads(before)
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@CASES
def test_deterministic_cuda_gradients_do_not_depend_on_the_order_of_threads(case):
    tensors = leaves(case.tensors())

    def is_repeatable():
        runs = []
        for backwards in (False, True):
            with emulated(reversed=backwards):
                runs.append(results(case.ours, tensors))
        return all(map(torch.equal, *runs))

    with deterministic():
        assert is_repeatable()
    assert is_repeatable() == isinstance(case, Depthwise)  # which has no atomics at all


@CASES
def test_deterministic_runs_repeat(device, case):
    tensors = leaves(case.tensors(), device)
    with deterministic():
        assert all(map(torch.equal, results(case.ours, tensors), results(case.ours, tensors)))


@CASES
def test_the_native_kernels_are_what_runs(native_device, case):
    _kernels.reset_usage()
    with deterministic():
        results(case.ours, leaves(case.tensors(), native_device, torch.half))
    assert [use.reason for use in _kernels.usage()] == [None] * 3


@CASES
@pytest.mark.slow
def test_a_cpu_with_narrow_vectors_gets_the_same_results(case, monkeypatch):
    monkeypatch.setitem(devices.backends, CPU, CpuBackend("baseline"))
    for dtype, layout in zip(DTYPES, LAYOUTS, strict=True):
        assert_matches(case, [layout(t.to(dtype)).requires_grad_() for t in case.tensors()])


def test_the_column_buffer_does_not_grow_with_the_map(device, monkeypatch):
    monkeypatch.setattr(convolution, "COLUMN_BYTES", {"cpu": 2**18, "gpu": 2**18})
    case = Deform(size=(48, 48), kernel=(5, 5), padding=(2, 2), groups=1, per_group=64, batch=1)
    tensors = leaves(case.tensors(), device)
    peak = peak_bytes(lambda: results(case.ours, tensors), torch.device(device))
    # torch 2.16 allocates cuBLAS's workspace for each product, where earlier releases keep one.
    tiny = torch.ones(2, 2, device=device)
    peak -= peak_bytes(lambda: tiny @ tiny, torch.device(device))
    whole_columns = tensors[0].nbytes * 25
    assert tensors[0].nbytes < peak < whole_columns / 3


@pytest.mark.parametrize("kind", [Deform, Depthwise])
def test_reads_past_2_to_the_31_elements(native_device, kind):
    try:
        # On a CPU, only the pages that are touched take memory.
        memory = torch.empty(2**31 + 2**18, dtype=torch.half, device=native_device)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB")
    if kind is Deform:
        small = Deform((2, 4), (1, 1), (1, 1), (0, 0), batch=1, groups=1, per_group=8, reach=0)
        large = Deform((2**14 + 1, 2**14), (1, 1), (2**14, 2**12), (0, 0), groups=1)
        input = memory[: 8 * 2**14 * (2**14 + 1)].view(1, *large.size, 8).permute(0, 3, 1, 2)
        for y in (0, 1, -1):
            input[:, :, y] = 0
        read = input[:, :, :: 2**14, :: 2**12]
    else:
        small = large = Depthwise()
        read = input = memory.as_strided((2, 3, 3, 4, 5), (60, 20, 2**30, 5, 1))
    values, *rest = (tensor.to(native_device, torch.half) for tensor in small.tensors())
    read.copy_(values)
    with deterministic():
        got = large.ours(input, *rest)
    assert_agree([got], expected(small, [values, *rest]), torch.half)
