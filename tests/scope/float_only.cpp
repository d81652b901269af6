// An extension of the old kind: its kernels read float, and refuse anything else.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

at::Tensor multiply(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor left = a.contiguous(), right = b.contiguous();
  const float *x = left.data_ptr<float>(), *y = right.data_ptr<float>();
  at::Tensor out = left.new_empty(left.sizes());
  for (int64_t i = 0; i < out.numel(); ++i) out.data_ptr<float>()[i] = x[i] * y[i];
  return out;
}

TORCH_LIBRARY(float_only, m) { m.def("multiply", multiply); }
