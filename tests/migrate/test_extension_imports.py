"""Imports of the extensions that are compiled into the user's own package."""

import importlib
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from apex_compat._catalog.extensions import STAND_INS
from tests.cli.conftest import write  # noqa: F401

from .test_rules import migrate

OPS = "from apex_compat.ops import"
C = f"{OPS} maskrcnn_ext as _C"


@pytest.fixture
def script(write):  # noqa: F811
    write("fork/csrc/vision.cpp", "roi_align_forward roi_pool_forward")
    write("fork/layers/defaults.py", "_C = {}")
    write("other/csrc/vision.cpp", "roi_align_forward")
    write(f"built/deform_conv_cuda{EXTENSION_SUFFIXES[0]}", "")
    write(f"fork/layers/deform_pool_cuda{EXTENSION_SUFFIXES[0]}", "")
    write("copy/functions.py", "_backend.backward_reduce()")
    return write("fork/layers/nms.py", "")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from maskrcnn_benchmark import _C", C),
        ("from fork import _C  # ours\nf(_C.nms).x", f"{C}  # ours\nf(_C.nms).x"),
        ("from .. import _C as ext", f"{OPS} maskrcnn_ext as ext"),
        ("import fork._C as _C", C),
        ("from .._C import nms", "from apex_compat.ops.maskrcnn_ext import nms"),
        ("if x:\n  from fork import a, _C, b", f"if x:\n  {C}\n  from fork import a, b"),
        ("if x: from fork import _C, a", f"if x: {C}; from fork import a"),
        (
            "from . import (deform_conv_cuda,\n  deform_conv_ext)",
            f"{OPS} deform_conv_cuda\n{OPS} deform_conv_ext",
        ),
        ("import deform_conv_ext", f"{OPS} deform_conv_ext"),
        ("from copy import _backend", "from apex_compat.ops.inplace_abn import _backend"),
        ("import inplace_abn", f"{OPS} inplace_abn"),
        ("import inplace_abn.functions", f"{OPS} inplace_abn"),
        ("import inplace_abn.abn as a", "from apex_compat.ops.inplace_abn import abn as a"),
        ("from inplace_abn import ABN", "from apex_compat.ops.inplace_abn import ABN"),
        ("from inplace_abn.abn import ABN", "from apex_compat.ops.inplace_abn.abn import ABN"),
        ("import scaled_softmax_cuda", "from apex_compat import scaled_softmax_cuda"),
        (
            "import generic_scaled_masked_softmax_cuda as g",
            "from apex_compat import scaled_masked_softmax_cuda as g",
        ),
    ],
)
def test_rewrites_once(script, before, after):
    assert migrate(before, script) == (after, ())
    assert migrate(after, script) == (after, ())


@pytest.mark.parametrize(
    "text",
    [
        "from torch import _C",
        "import torch._C",
        "import _C",
        "from other import _C",
        "from . import _C",
        "from .defaults import _C as cfg",
        "from .defaults import deform_conv_cuda",
        "import deform_pool_cuda",
        "from built import deform_conv_cuda",
        "from fork import _backend",
        "from .inplace_abn import ABN",
        "from inplace_abn.mine import x",
    ],
)
def test_leaves_alone(script, text):
    assert migrate(text, script) == (text, ())


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("from fork import _C\nnms, more = _C.nms, _C.ml_nms", "lacks ml_nms"),
        ("from fork._C import nms, soft_nms", "lacks soft_nms"),
        ("import fork._C", "use apex_compat.ops.maskrcnn_ext"),
    ],
)
def test_reports_what_it_cannot_rewrite(script, text, says):
    after, (finding,) = migrate(text, script)
    assert after == text and finding.line == 1 and says in finding.message


@pytest.mark.parametrize("row", STAND_INS.values(), ids=STAND_INS)
def test_each_row_names_a_module_that_has_its_parts(row):
    ours = importlib.import_module(row.ours)
    assert [name for name in (*row.parts, *row.functions) if not hasattr(ours, name)] == []
