"""Compiled extensions and their wrappers, which old code imports under bare names."""

import re
from pathlib import Path
from typing import NamedTuple

__all__ = ["EXTENSIONS", "VENDORED", "Extension"]


class Extension(NamedTuple):
    """Our module for a bare name, and how to tell the original from an unrelated namesake."""

    ours: str
    #: Text that the original's file contains, whether it is source or a compiled library.
    marker: bytes
    #: The classes and functions of an original that is written in Python.
    defines: tuple[str, ...] = ()

    def replaces(self, origin: Path) -> bool:
        """Whether the module at ``origin`` is the original, with no definitions of the user's."""
        try:
            files = origin.parent.glob("*.py") if origin.name == "__init__.py" else [origin]
            content = b"\n".join(file.read_bytes() for file in files)
        except OSError:
            return False
        if self.marker not in content:
            return False
        if origin.suffix != ".py":
            return True
        defined = re.findall(rb"(?m)^(?:class|def) ([A-Za-z]\w*)", content)
        return bool(self.defines) and all(name.decode() in self.defines for name in defined)


_DCN = ("DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling")
_DEPTHWISE = ("DepthwiseConv3d", "DepthwiseConv3dFunction", "depthwise_conv3d")

EXTENSIONS = {
    "amp_C": Extension("apex_compat.amp_C", b"multi_tensor_scale"),
    "apex_C": Extension("apex_compat.apex_C", b"unflatten"),
    "fused_adam_cuda": Extension("apex_compat.fused_adam_cuda", b"adam"),
    "fused_layer_norm_cuda": Extension("apex_compat.fused_layer_norm_cuda", b"forward_affine"),
    "xentropy_cuda": Extension("apex_compat.xentropy_cuda", b"xentropy"),
    "dcn_v2": Extension("apex_compat.ops.dcn_v2", b"class DCNv2", _DCN),
    "_ext": Extension("apex_compat.ops.dcn_v2_ext", b"dcn_v2_forward"),
    "depthwise_conv3d": Extension("apex_compat.ops.depthwise", b"DWCONV_CUDA", _DEPTHWISE),
    "DWCONV_CUDA": Extension("apex_compat.ops.depthwise_ext", b"conv_depthwise3d_cuda"),
}

#: The modules of a copy of DCNv2 that sits inside the user's own package.
VENDORED = {
    "dcn_v2": EXTENSIONS["dcn_v2"],
    "dcn_v2_func": Extension(
        "apex_compat.ops.dcn_v2_func",
        b"class DCNv2Function",
        ("DCNv2Function", "DCNv2PoolingFunction"),
    ),
}
