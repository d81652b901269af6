"""The quick form of `sweep`: one sample of each op."""

import pytest
import torch

from apex_compat._scope import op_table

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PARTS = 4


@pytest.fixture(scope="module")
def sweep():
    from tests.scope import sweep  # takes seconds, which collection should not

    return sweep


def faults(sweep, ops, limit=6):
    found = (result for op in ops for result in sweep.sweep(op, limit))
    return [description for verdict, description in found if verdict in sweep.FAULTS]


@pytest.mark.parametrize("part", range(PARTS))
def test_no_op_depends_on_the_device_for_its_result(part, sweep):
    ops = sweep.operators()
    assert len(ops) > 500
    assert faults(sweep, ops[part::PARTS], limit=1) == []


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("view_as_complex", "ComplexHalf"),
        ("nn.functional.binary_cross_entropy", "fails first on CUDA"),
        ("addr", "crash"),
        ("exp", "devices disagree"),
    ],
)
def test_the_sweep_finds_what_the_table_is_there_for(name, fault, sweep, monkeypatch):
    monkeypatch.setattr(op_table, "FP32", [])
    monkeypatch.setattr(op_table, "RULES", {})
    monkeypatch.setattr(op_table, "RULES_WITHOUT_AUTOCAST", {})
    assert any(
        fault in found for found in faults(sweep, [op for op in sweep.op_db if op.name == name])
    )


def test_the_sweep_finds_fp16_at_a_bf16_level(sweep, monkeypatch):
    def in_fp16(op, x):
        return op(x.to(torch.float16))

    monkeypatch.setattr(op_table, "RULES", {in_fp16: ["tanh"]})
    found = faults(sweep, [op for op in sweep.op_db if op.name == "tanh"])
    assert any("fp16 at a bf16 level" in description for description in found)
