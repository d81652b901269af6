"""The old modules that have a stand-in here, and how each is told from an unrelated namesake."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

__all__ = ["EXTENSIONS", "STAND_INS", "VENDORED", "Extension", "Home"]

_BINDING = re.compile(rb'(?m)^\s*\w+\.def\(\s*"(\w+)"')


class Home(NamedTuple):
    """The package of the user's that an extension is built into, and imported from."""

    #: A pattern, from the package's folder, for the files that bind or use the extension.
    sources: str
    #: What those files must match. None if the extension's own name is evidence enough.
    evidence: bytes | None = None
    #: Packages that need no such evidence.
    packages: tuple[str, ...] = ()

    def is_in(self, package: str, folders: Iterable[Path]) -> bool:
        """Whether the package of this name, in these folders, is such a home."""
        if self.evidence is None or package.rpartition(".")[2] in self.packages:
            return True
        return bool(re.search(self.evidence, self._read(folders)))

    def bound(self, folders: Iterable[Path]) -> list[str]:
        """The functions that the sources give to pybind11."""
        return [name.decode() for name in _BINDING.findall(self._read(folders))]

    def _read(self, folders: Iterable[Path]) -> bytes:
        return _content(file for folder in folders for file in sorted(folder.glob(self.sources)))


class Extension(NamedTuple):
    """Our module for an old one."""

    ours: str
    #: Text that the original's file contains, whether it is source or a compiled library.
    marker: bytes
    #: The classes and functions of an original that is written in Python.
    defines: tuple[str, ...] = ()
    #: Whether ours wins even over an original that loads. Otherwise only where the import fails.
    shadows: bool = False
    #: Whether it is imported under its name alone.
    bare: bool = True
    #: Whether it is a Python file of DCNv2, which projects copy into their own packages.
    vendored: bool = False
    #: Where it is imported from, if it is compiled into the user's own package.
    home: Home | None = None
    #: What it has, where forks are known to add more.
    functions: tuple[str, ...] = ()
    #: The modules of a package.
    parts: tuple[str, ...] = ()

    def is_marked(self, origin: Path) -> bool:
        """Whether the module at ``origin`` is the original, or was made from it."""
        return self.marker in _module_content(origin)

    def replaces(self, origin: Path) -> bool:
        """Whether ours wins over the module at ``origin``, which has nothing of the user's."""
        content = _module_content(origin) if self.shadows else b""
        if self.marker not in content:
            return False
        if origin.suffix != ".py":
            return True
        defined = re.findall(rb"(?m)^(?:class|def) ([A-Za-z]\w*)", content)
        return bool(self.defines) and all(name.decode() in self.defines for name in defined)


def _module_content(origin: Path) -> bytes:
    return _content(origin.parent.glob("*.py") if origin.name == "__init__.py" else [origin])


def _content(files: Iterable[Path]) -> bytes:
    try:
        return b"\n".join(file.read_bytes() for file in files)
    except OSError:
        return b""


_DCN = ("DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling")
_DCN_FUNCTIONS = ("DCNv2Function", "DCNv2PoolingFunction")
_DEPTHWISE = ("DepthwiseConv3d", "DepthwiseConv3dFunction", "depthwise_conv3d")
_MASKRCNN = """
    deform_conv_backward_input deform_conv_backward_parameters deform_conv_forward
    deform_psroi_pooling_backward deform_psroi_pooling_forward modulated_deform_conv_backward
    modulated_deform_conv_forward nms roi_align_backward roi_align_forward roi_pool_backward
    roi_pool_forward sigmoid_focalloss_backward sigmoid_focalloss_forward
""".split()
#: Other projects have a RoIAlign of this name too, with other arguments, but not these beside it.
_BINDS_MASKRCNN = rb"(?s)\A(?=.*\broi_align_forward)(?=.*\b(roi_pool|sigmoid_focalloss)_forward)"

#: Each old module, by the last part of its name.
STAND_INS = {
    "amp_C": Extension("apex_compat.amp_C", b"multi_tensor_scale", shadows=True),
    "apex_C": Extension("apex_compat.apex_C", b"unflatten", shadows=True),
    "fused_adam_cuda": Extension("apex_compat.fused_adam_cuda", b"adam", shadows=True),
    "fused_layer_norm_cuda": Extension(
        "apex_compat.fused_layer_norm_cuda", b"forward_affine", shadows=True
    ),
    "xentropy_cuda": Extension("apex_compat.xentropy_cuda", b"xentropy", shadows=True),
    "fused_weight_gradient_mlp_cuda": Extension(
        "apex_compat.fused_weight_gradient_mlp_cuda", b"wgrad_gemm_accum"
    ),
    "scaled_softmax_cuda": Extension("apex_compat.scaled_softmax_cuda", b"scaled_softmax"),
    "scaled_masked_softmax_cuda": Extension(
        "apex_compat.scaled_masked_softmax_cuda", b"scaled_masked_softmax"
    ),
    "generic_scaled_masked_softmax_cuda": Extension(
        "apex_compat.scaled_masked_softmax_cuda", b"scaled_masked_softmax"
    ),
    "scaled_upper_triang_masked_softmax_cuda": Extension(
        "apex_compat.scaled_upper_triang_masked_softmax_cuda", b"scaled_upper_triang"
    ),
    "dcn_v2": Extension(
        "apex_compat.ops.dcn_v2", b"class DCNv2", _DCN, shadows=True, vendored=True
    ),
    "dcn_v2_func": Extension(
        "apex_compat.ops.dcn_v2_func",
        b"class DCNv2Function",
        _DCN_FUNCTIONS,
        shadows=True,
        bare=False,
        vendored=True,
    ),
    "_ext": Extension("apex_compat.ops.dcn_v2_ext", b"dcn_v2_forward", shadows=True),
    "depthwise_conv3d": Extension(
        "apex_compat.ops.depthwise", b"DWCONV_CUDA", _DEPTHWISE, shadows=True
    ),
    "DWCONV_CUDA": Extension(
        "apex_compat.ops.depthwise_ext", b"conv_depthwise3d_cuda", shadows=True
    ),
    "deform_conv_cuda": Extension(
        "apex_compat.ops.deform_conv_cuda",
        b"deform_conv_forward",
        home=Home("src/deform_conv_cuda.cpp"),
    ),
    "deform_conv_ext": Extension(
        "apex_compat.ops.deform_conv_ext",
        b"deform_conv_forward",
        home=Home("src/deform_conv_ext.cpp"),
    ),
    "deform_pool_cuda": Extension(
        "apex_compat.ops.deform_pool_cuda",
        b"deform_psroi_pooling",
        home=Home("src/deform_pool_cuda.cpp"),
    ),
    "_C": Extension(
        "apex_compat.ops.maskrcnn_ext",
        b"roi_align_forward",
        bare=False,
        home=Home("csrc/*.cpp", _BINDS_MASKRCNN, ("maskrcnn_benchmark", "fcos_core")),
        functions=tuple(_MASKRCNN),
    ),
    "inplace_abn": Extension(
        "apex_compat.ops.inplace_abn",
        b"class InPlaceABNSync",
        parts=("_backend", "abn", "functions", "group"),
    ),
    "_backend": Extension(
        "apex_compat.ops.inplace_abn._backend",
        b"backward_reduce",
        bare=False,
        home=Home("*.py", rb"_backend\.backward_reduce\b", ("inplace_abn",)),
    ),
}

EXTENSIONS = {name: row for name, row in STAND_INS.items() if row.bare}
VENDORED = {name: row for name, row in STAND_INS.items() if row.vendored}
