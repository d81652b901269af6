"""A family of one small kernel, written into a folder, which builds in a moment."""

from ctypes import c_int64

import torch

from apex_compat._kernels.runtime import Entry, Family, Kernel, Pointer, pack, struct

STRUCT = "struct Twice { const void* in; void* out; Index count; };"
BODY = "static_cast<T*>(a.out)[i] = narrow<T>(2 * widen(static_cast<const T*>(a.in)[i]));"
SOURCES = {
    "cpu/example.cpp": f"""{STRUCT}
        template <class T> void twice(const Twice& a, int) {{
          for (Index i = 0; i < a.count; ++i) {BODY}
        }}""",
    "cuda/example.cu": f"""{STRUCT}
        template <class T> INLINE void twice(const Twice& a) {{
          const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
          if (i < a.count) {BODY}
        }}""",
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FIELDS = {"in": Pointer, "out": Pointer, "count": c_int64}


def twice_kernel(root, change=("", ""), fields=FIELDS):
    """Doubles a tensor. ``change`` is a replacement to make in the sources."""
    for name, text in SOURCES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text.replace(*change))
    entry = Entry("twice", struct("Twice", **fields), [(dtype,) for dtype in DTYPES], threads=32)

    def native(backend, x):
        out = torch.empty_like(x)
        args = pack(entry.args, **{"in": x}, out=out, count=len(x))
        backend.launch(entry, args, (x.dtype,), grid=-(-len(x) // 32))
        return out

    return Kernel(
        Family("example", root),
        "twice",
        entries=[entry],
        native=native,
        definition=lambda x: 2 * x,
        samples=lambda device: [(torch.arange(40, device=device).to(dtype),) for dtype in DTYPES],
    )
