"""The stand-ins that give way to an extension which loads, and those inside the user's package."""

import importlib.machinery
import pickle
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from apex_compat import amp
from apex_compat.ops import inplace_abn, maskrcnn_ext

pytestmark = pytest.mark.usefixtures("installed")

BUILT = importlib.machinery.EXTENSION_SUFFIXES[0]
MARKERS = "roi_align_forward scaled_softmax"
BINDINGS = 'm.def("roi_align_forward", &a);\nm.def("roi_pool_forward", &b);\n'


@pytest.mark.parametrize(
    "statement", ["from . import _C", "from {} import _C", "import {}._C as _C"]
)
@pytest.mark.parametrize("package", ["maskrcnn_benchmark", "scene_graphs"])
def test_maskrcnns_extension_is_served_under_any_package_name(write, load, package, statement):
    write(f"{package}/__init__.py", statement.format(package))
    if package != "maskrcnn_benchmark":
        write(f"{package}/csrc/vision.cpp", BINDINGS)
    assert load(package)._C is maskrcnn_ext


@pytest.mark.parametrize("source", [None, 'm.def("roi_align_forward", &a);\nm.def("nms", &b);'])
def test_an_unrelated_extension_keeps_its_error(write, load, source):
    write("other/__init__.py", "")
    if source:
        write("other/csrc/vision.cpp", source)
    for name in ("other._C", "other._backend", "_C", "_backend"):
        with pytest.raises(ModuleNotFoundError, match=name):
            load(name)


def test_a_function_that_a_fork_added_can_be_read_and_raises_when_called(write, load):
    write("fork/csrc/vision.cpp", BINDINGS + '  m.def("ml_nms", &c);\n// m.def("gone", &d);')
    extension = load("fork._C")
    ml_nms = amp.float_function(extension.ml_nms)
    with pytest.raises(NotImplementedError, match=r"fork\._C\.ml_nms was added"):
        ml_nms(1, 2)
    with pytest.raises(AttributeError, match="'gone'"):
        extension.gone()
    assert extension.nms is maskrcnn_ext.nms and not hasattr(maskrcnn_ext, "ml_nms")


@pytest.mark.parametrize("name", ["deform_conv_cuda", "deform_conv_ext", "deform_pool_cuda"])
def test_a_deformable_extension_is_served_to_a_relative_import(write, load, name):
    write("dcn/functions/wrapper.py", f"from .. import {name} as extension")
    assert load("dcn.functions.wrapper").extension is load(f"apex_compat.ops.{name}")


@pytest.mark.parametrize("name", ["maskrcnn_benchmark._C", "scaled_softmax_cuda"])
def test_a_compiled_extension_that_loads_wins(write, load, name):
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        pytest.skip("this Python has no headers")
    last, library = name.rpartition(".")[2], write(name.replace(".", "/") + BUILT, "")
    source = f"""
        #include <Python.h>
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{last}", "{MARKERS}"}};
        PyMODINIT_FUNC PyInit_{last}() {{ return PyModule_Create(&module); }}
    """
    command = ["g++", "-shared", "-fPIC", f"-I{include}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    assert load(name).__file__ == str(library)
    del sys.modules[name]


@pytest.mark.parametrize("name", ["maskrcnn_benchmark._C", "dcn.deform_conv_cuda", "inplace_abn"])
def test_a_module_that_the_user_wrote_wins(write, load, name):
    text = "MINE = 'roi_align_forward deform_conv_forward'\nclass InPlaceABNSync: pass"
    write(name.replace(".", "/") + ".py", text)
    assert load(name).MINE


@pytest.mark.parametrize(
    ("name", "ours"),
    [("maskrcnn_benchmark._C", "ops.maskrcnn_ext"), ("scaled_softmax_cuda", "scaled_softmax_cuda")],
)
def test_a_stale_build_gives_way_unless_it_is_unrelated(write, load, capsys, name, ours):
    write(name.replace(".", "/") + BUILT, "\x7fELF something else")
    with pytest.raises(ImportError, match=BUILT):
        load(name)
    write(name.replace(".", "/") + BUILT, f"\x7fELF {MARKERS}")
    assert load(name) is load(f"apex_compat.{ours}")
    assert "cannot load" in capsys.readouterr().err


def test_the_parts_of_inplace_abn_are_ours_and_its_pickles_load(load):
    for part in ("abn", "functions", "group", "_backend"):
        assert load(f"inplace_abn.{part}") is getattr(inplace_abn, part)
    assert pickle.loads(b"cinplace_abn.abn\nInPlaceABNSync\n.") is inplace_abn.InPlaceABNSync


def test_a_copy_of_inplace_abn_keeps_its_python_files(write, load):
    write("modules/functions.py", "from . import _backend\nreduce = _backend.backward_reduce")
    assert load("modules.functions").reduce is inplace_abn._backend.backward_reduce


@pytest.mark.parametrize("folder", ["inplace_abn", "inplace_abn/inplace_abn"])
def test_a_clone_of_inplace_abn_that_was_never_installed_gives_way(write, load, folder):
    write(f"{folder}/__init__.py", "from .abn import InPlaceABNSync\nfrom ._version import version")
    write(f"{folder}/abn.py", "class InPlaceABNSync: pass")
    assert load("inplace_abn") is inplace_abn
    assert load("inplace_abn.abn") is inplace_abn.abn
