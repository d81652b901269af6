"""A stand-in for each function that torch imports from NVIDIA's libraries.

The real ones would crash on our handles. Those in ``native/`` take precedence over these.
"""

import re
import subprocess

_LIBRARIES = r"(cublas|cudnn|cufft|cusolver|cusparse|nccl)[A-Z]"

#: The first pattern that matches decides. The macros are those of ``native/stubs.h``.
_BEHAVIOURS = {
    r".*(Version|ErrorString|GetProperty)$": None,  # the real function needs no device
    r"cublasLtMatmul$": "LAUNCHES",
    r"(cublas|cusparse)Lt": None,
    r"cublas.(gels|geqrf|getr[fs])Batched": "LACKS",  # torch reads a status that they write
    r"(cublas|cudnn)Create": "CREATES",
    r"(cublas|cudnn|cufft)(Create|Destroy|Set|Restore)|cublasGet\w+Mode": "SUCCEEDS",
    r"cublas|cufftXtExec|cudnn(Convolution|BatchNormalization|RNN|SpatialTf)": "LAUNCHES",
    r"": "LACKS",
}


def source(torch_libraries):
    """C++ that defines them all."""
    files = sorted(torch_libraries.glob("libtorch_cuda*.so"))
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *files], text=True)
    lines = ['#include "stubs.h"']
    for name in sorted({match[0] for match in re.finditer(rf"\b{_LIBRARIES}\w*", listing)}):
        macro = next(macro for pattern, macro in _BEHAVIOURS.items() if re.match(pattern, name))
        if macro is not None:
            lines.append(f"{macro}({name})")
    return "\n".join(lines) + "\n"
