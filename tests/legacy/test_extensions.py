import importlib
import importlib.machinery

import pytest
import torch

from apex_compat._catalog.extensions import EXTENSIONS

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("name", EXTENSIONS)
def test_a_bare_name_gives_our_module(name):
    assert importlib.import_module(name) is importlib.import_module(EXTENSIONS[name].ours)


@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
@pytest.mark.parametrize("name", ["amp_C", "_ext", "dcn_v2", "depthwise_conv3d"])
def test_the_users_unrelated_module_is_not_hidden(write, load, name, file):
    write(file.format(name), "MINE = True")
    assert load(name).MINE


def test_the_users_folder_of_extensions_is_not_hidden(write, load):
    write("_ext/nms.py", "MINE = True")
    assert load("_ext.nms").MINE


def test_a_stale_build_of_the_original_is_shadowed(write, load, capsys):
    write("amp_C" + importlib.machinery.EXTENSION_SUFFIXES[0], "\x7fELF multi_tensor_scale")
    assert load("amp_C").__name__ == "apex_compat.amp_C"
    assert "shadowing" in capsys.readouterr().err


def test_upstreams_depthwise_package_is_shadowed(write, load):
    write("depthwise_conv3d/__init__.py", "from .layer import DepthwiseConv3d")
    write("depthwise_conv3d/layer.py", "import DWCONV_CUDA\nclass DepthwiseConv3d: pass")
    assert load("depthwise_conv3d").__name__ == "apex_compat.ops.depthwise"


def test_a_copy_of_dcn_v2_is_replaced_unless_the_user_has_added_to_it(write, load):
    write("dcn_v2.py", "import _ext\nclass DCNv2: pass")
    assert importlib.util.find_spec("dcn_v2").origin == load("apex_compat.ops.dcn_v2").__file__
    write("dcn_v2.py", "import _ext\nclass DCNv2: pass\nclass DCN_sep(DCNv2): pass")
    assert load("dcn_v2").DCN_sep
    assert load("dcn_v2")._ext is load("apex_compat.ops.dcn_v2_ext")


@pytest.mark.parametrize("copy", ["from ._ext import dcn_v2\nclass DCNv2: pass", None])
def test_a_vendored_dcn_v2_that_is_broken_or_missing_is_redirected(write, load, capsys, copy):
    write("networks/dla.py", "from .DCNv2.dcn_v2 import DCN")
    if copy:
        write("networks/DCNv2/dcn_v2.py", copy)
    layer = load("networks.dla").DCN(2, 3, kernel_size=3, stride=1, padding=1)
    x = torch.randn(1, 2, 5, 5)
    # A new DCN has no offsets, and a mask of one half.
    torch.testing.assert_close(layer(x), torch.conv2d(x, layer.weight / 2, padding=1))
    assert "takes its place" in capsys.readouterr().err


def test_a_vendored_copy_keeps_the_parts_that_can_load(write, load):
    write("lib/dcn_v2.py", "from .dcn_v2_func import DCNv2Function\nclass DCNv2: pass")
    write(
        "lib/dcn_v2_func.py", "from torch.utils.ffi import _wrap_function\nclass DCNv2Function: 0"
    )
    module = load("lib.dcn_v2")
    assert module.DCNv2.__module__ == "lib.dcn_v2"
    assert module.DCNv2Function is load("apex_compat.ops.dcn_v2_func").DCNv2Function


def test_an_unrelated_module_in_a_package_keeps_its_error(write, load):
    write("ctr/dcn_v2.py", "import missing_dependency\nclass DeepCrossNetwork: pass")
    with pytest.raises(ImportError, match="missing_dependency"):
        load("ctr.dcn_v2")
    with pytest.raises(ModuleNotFoundError, match="dcn_v2_func"):
        load("dcn_v2_func")
