"""Whole files: every byte outside an edit survives, in each kind of file."""

import codecs
import json
from pathlib import Path

import pytest

from apex_compat.migrate.edits import Unreadable
from apex_compat.migrate.files import migrate_bytes

BEFORE = (
    "import numpy as np\nif True:\n\ts = 'café'; from apex import amp  # naïve\n"
    "\tfrom collections import deque, Set\n\x0c\nx = ('é', np.float).cuda(async=True)"
)
AFTER = (
    "import numpy as np\nif True:\n\ts = 'café'; from apex_compat import amp  # naïve\n"
    "\tfrom collections import deque\n\tfrom collections.abc import Set\n\x0c\n"
    "x = ('é', float).cuda(non_blocking=True)"
)
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "gbk": lambda text: f"#!/usr/bin/python\n# coding=gbk\n{text}".replace("ï", "模").encode("gbk"),
    "wide characters": lambda text: text.replace("é", "😀\u2028").encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_python_keeps_its_encoding_and_line_ends(save):
    assert migrate_bytes(save(BEFORE), Path("a.py")) == (save(AFTER), ())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"import apex\nprint 'hello'\n", "Python 2"),
        (b"print 'hello'\n", "Python 2"),
        (b"import apex\ndef (:\n", "not valid Python 3"),
        (b"import apex\n\0", "not valid Python 3"),
        (b"import apex\n\n\n# caf\xe9\n", "declare its encoding"),
        (b"# coding: klingon\nimport apex\n", "klingon"),
        (b"import apex\nx = " + b"(" * 5000, "not valid Python 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_python_that_cannot_be_read_names_the_cause(data, cause):
    with pytest.raises(Unreadable, match=cause):
        migrate_bytes(data, Path("a.py"))


def notebook(cells, **style):
    def cell(text):
        output = {"output_type": "stream", "text": ["import apex\n"], "source": ["import apex"]}
        return {"cell_type": "code", "outputs": [output], "source": text.splitlines(True)}

    prose = {"cell_type": "markdown", "source": ["import apex"]}
    return json.dumps({"cells": [prose, *map(cell, cells)], "nbformat": 4}, **style).encode()


CELLS = [
    (
        "%matplotlib inline\nimport numpy as np\ns = '😀é\\\"'; import apex",
        "apex",
        "apex_compat as apex",
    ),
    ("files = !ls é\nnp.zeros?\nif files:\n    !echo np.float\n    np.Inf\n", "np.Inf", "np.inf"),
    ("%%time\nx.cuda(async=True)", "async", "non_blocking"),
    ("%time y = np.float(1)", "np.float", "float"),
    ("y = (1\n%x)\nawait f(np.int)", "np.int", "int"),
    ("!python \\\n  -m apex.parallel.multiproc a.py", "apex", "apex_compat"),
    ("%%bash\npython -m apex.parallel.multiproc a.py", "apex", "apex_compat"),
    ("%%html\nimport apex", "", ""),
    ("", "", ""),
]


@pytest.mark.parametrize("style", [{"indent": 1, "ensure_ascii": False}, {"separators": ",:"}])
def test_a_notebook_changes_only_inside_its_code(style):
    before = notebook([text for text, _, _ in CELLS], **style)
    after = notebook([text.replace(old, new) for text, old, new in CELLS], **style)
    assert migrate_bytes(before, Path("a.ipynb")) == (after, ())
    assert migrate_bytes(after, Path("a.ipynb")) == (after, ())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda code: {"cells": [{"source": code, "cell_type": "code"}]},
        lambda code: {"worksheets": [{"cells": [{"cell_type": "code", "input": [code]}]}]},
    ],
)
def test_older_notebook_layouts_are_migrated(wrap):
    after, _ = migrate_bytes(json.dumps(wrap("x\nimport amp_C")).encode(), Path("a.ipynb"))
    assert json.loads(after) == wrap("x\nfrom apex_compat import amp_C")


def test_a_broken_cell_is_reported_and_the_others_are_migrated():
    before = notebook(["import apex\nprint 'x'", "from apex import amp"])
    after, (finding,) = migrate_bytes(before, Path("a.ipynb"))
    assert after == notebook(["import apex\nprint 'x'", "from apex_compat import amp"])
    assert finding.message.startswith("cell 2, line 1: not valid Python 3")


@pytest.mark.parametrize("data", [b"", b'{"cells": [{"sou', b"[]", b'{"cells": 3}', b'"cells"'])
def test_a_damaged_notebook_is_named_as_such(data):
    with pytest.raises(Unreadable, match="damaged notebook"):
        migrate_bytes(data, Path("a.ipynb"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("latin-1"),
        lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    ],
)
def test_a_shell_script_gets_our_launcher_but_its_comments_do_not(save):
    script = "# -m apex.parallel.multiproc é\r\npython -m \\\n {}.parallel.multiproc a.py $#\n"
    after, findings = migrate_bytes(save(script.format("apex")), Path("a.sh"))
    assert (after, findings) == (save(script.format("apex_compat")), ())


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("requirements.txt", "apex==0.1\n# apex\napex_compat\napexpy\nNVIDIA-apex", [1, 5]),
        ("requirements-mac.txt", "six\rapex\r", [2]),
        ("requirements/gpu.txt", "six\r\ngit+https://github.com/NVIDIA/apex.git#egg=apex", [2]),
        ("environment.yml", "name: apex\ndependencies:\n  - conda-forge::nvidia-apex=0.1", [3]),
        ("pyproject.toml", 'dependencies = ["six", "apex>=0.1"]', [1]),
        ("setup.py", "setup(\n  install_requires=[\n    'apex',\n  ])", [3]),
        ("Dockerfile", "FROM x\nRUN git clone https://github.com/NVIDIA/apex\nRUN cd apex", [2]),
        ("roi.cu", "#include <ATen/ATen.h>\n#include <THC/THC.h>\n#include <TH/TH.h>", [2]),
        ("new.cu", "#include <THC/THCAtomics.cuh>", []),
    ],
)
def test_dependencies_on_apex_and_thc_are_reported(name, text, lines):
    after, findings = migrate_bytes(text.encode(), Path(name))
    assert after == text.encode()
    assert [finding.line for finding in findings] == lines
