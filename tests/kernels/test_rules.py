"""Every rule against its torch definition, on the inputs where kernels go wrong."""

import pytest
import torch

from apex_compat._kernels import reset_usage, usage
from apex_compat._kernels.diagnostics import families
from apex_compat._kernels.lists import ListKernel
from apex_compat._kernels.lists.definition import apply_definition
from apex_compat._kernels.lists.launch import CHUNK
from apex_compat._kernels.lists.samples import sample
from apex_compat._kernels.runtime.verify import agree, tensors_in

RULES = [k for family in families() for k in family.kernels if isinstance(k, ListKernel)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
every_rule = pytest.mark.parametrize("kernel", RULES, ids=lambda kernel: kernel.name)


def compare(kernel, make, rows=None):
    """Run a kernel and its definition on equal inputs, and compare those rows, or else all."""
    (columns, call), (expected, same_call) = make(), make()
    reset_usage()
    totals = kernel.apply(*columns, skip=call.skip, overflow=call.overflow, **call.args)
    assert [record.reason for record in usage()] == [None]
    rows = rows or range(len(columns[0]))
    apply_definition(kernel.rule, expected, same_call, rows)
    assert call.overflow.item() == same_call.overflow.item()
    for row in rows:
        got = [column[row] for column in columns] + ([] if totals is None else [totals[row]])
        wanted = [column[row] for column in expected]
        wanted += [] if totals is None else [same_call.totals[row]]
        for slot, pair in enumerate(zip(tensors_in(got), tensors_in(wanted), strict=True)):
            assert agree(*pair), (row, slot, pair)


@every_rule
def test_empty_and_odd_sizes(kernel, native_device):
    sizes = [0, 1, 7, 8, 9, 0, 31, 2049, CHUNK - 1, CHUNK, 2 * CHUNK + 3, 0]
    compare(kernel, lambda: sample(kernel.rule, native_device, sizes, DTYPES))


@every_rule
def test_one_misaligned_tensor_in_a_row(kernel, native_device):
    def make():
        sizes = [531] * len(kernel.rule.names) * 2
        columns, call = sample(kernel.rule, native_device, sizes, DTYPES)
        shifted, _ = sample(kernel.rule, native_device, sizes, DTYPES, range(len(sizes)))
        for row in range(len(sizes)):
            columns[row // 2][row] = shifted[row // 2][row]
        return columns, call

    compare(kernel, make)


@every_rule
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values(kernel, native_device, value):
    def make():
        columns, call = sample(kernel.rule, native_device, [43, 43, 43, 43], DTYPES)
        for row, place in enumerate([0, 42, 21]):
            columns[0][row][place] = value
        return columns, call

    # The bits of a NaN, which the fingerprint hashes, differ between conversions.
    compare(kernel, make, [3] if kernel.name == "fingerprint" and value != value else None)


@every_rule
@pytest.mark.slow
def test_two_thousand_tensors(kernel, native_device):
    sizes = [1 + row * 7 % 23 for row in range(2000)]
    rows = [*range(0, 2000, 13), 1999]
    compare(kernel, lambda: sample(kernel.rule, native_device, sizes, DTYPES), rows)


@every_rule
def test_a_set_skip_flag_changes_nothing(kernel, kernel_device):
    columns, call = sample(kernel.rule, kernel_device, [40, 3], DTYPES)
    columns[0][0][0] = torch.inf
    before = [tensor.clone() for tensor in tensors_in(columns)]
    totals = kernel.apply(*columns, skip=call.skip + 1, overflow=call.overflow, **call.args)
    assert all(map(torch.equal, tensors_in(columns), before))
    assert not call.overflow.item()
    assert totals is None or not totals.any()
