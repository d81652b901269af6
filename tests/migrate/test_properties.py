"""Programs drawn from the rules' own cases, in awkward surroundings."""

import ast
import textwrap
import warnings
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from apex_compat.migrate import engine
from apex_compat.migrate.edits import splice
from apex_compat.migrate.files import migrate_bytes
from apex_compat.migrate.rules import IMPORT_RULES
from tests.migrate.test_rules import LEFT_ALONE, REPORTED, REWRITTEN

HEADER = "import torch, numpy as np, collections, pipes\nfrom torch.optim import lr_scheduler\n"
CASES = [case[0] for case in REWRITTEN + REPORTED] + LEFT_ALONE
STATEMENTS = [case for case in CASES if "async=True)" not in case and "import *" not in case]

expressions = st.recursive(
    st.sampled_from(
        [
            "x",
            "'é😀'",
            "np.float",
            "np . Inf",
            "np.NINF",
            "collections.Set",
            "pipes.quote",
            "torch._six.inf",
        ]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({})[:1].view(-1)",
                "({}\n).masked_fill(({}), 0)",
                "x.masked_select(~({}) if x else {})",
                "(iter({})).next()",
                "iter({}).next()",
                "torch.symeig({}, (True))",
                "torch.qr(*[{}])",
                "lr_scheduler.StepLR(({}),  # a, b\n verbose=({}),)",
                "lr_scheduler.StepLR(verbose={}, *[{}])",
                "[{} for y in ({})]",
                "(lambda float, next=0: {})",
                "f'''\n{{np.int}} {{x[:1].view(-1)!r:>{{np.Inf}}}}'''",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)
imports = st.builds(
    lambda names, layout: layout[0] + layout[1].join(names) + layout[2],
    st.lists(st.sampled_from(["Set", "deque", "Sized as S", "Counter"]), min_size=1, max_size=4),
    st.sampled_from(
        [
            ("from collections import ", ",", ""),
            ("from collections import ", " , \\\n  ", "  # end"),
            ("from collections import(", ",  # one, two\n", ",\n)"),
            ("from collections import (\n", "\n, ", "); x = 1"),
            ("if x: \\\n  from collections import ", ", ", ""),
        ]
    ),
)
surroundings = st.sampled_from(["", "def f():\n", "class C:\n", "if 'é':\n", "with x:\n"])
blocks = st.builds(
    lambda head, body, indent: head + textwrap.indent(body, indent if head else ""),
    surroundings,
    st.one_of(st.sampled_from(STATEMENTS), expressions, imports),
    st.sampled_from(["\t", "  "]),
)
programs = st.lists(blocks, min_size=1, max_size=5).map(lambda parts: HEADER + "\n".join(parts))


def is_valid(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ast.parse(source)
        except SyntaxError:
            return False
    return True


@settings(max_examples=300)
@given(programs, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_migration_is_idempotent_and_keeps_python_valid(program, line_end, encoding):
    before = program.replace("\n", line_end).encode(encoding)
    after, _ = migrate_bytes(before, Path("nowhere/a.py"), verify=False)
    assert is_valid(after) or not is_valid(before)
    assert migrate_bytes(after, Path("nowhere/a.py"), verify=False)[0] == after
    assert after.count(b"\r") == (after.count(b"\n") if line_end == "\r\n" else 0)


@settings(max_examples=80)
@given(programs)
def test_the_rules_applied_on_import_move_no_line(program):
    after = splice(program, engine.plan(program, IMPORT_RULES, keep_lines=True).edits)
    assert after.count("\n") == program.count("\n")
