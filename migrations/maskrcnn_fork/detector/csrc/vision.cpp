// What is left of the fork's extension: its list of functions, by which `run` recognises it. The
// kernels are left out of this example, since they included THC/THC.h and could not be built.
#include "kernels.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("nms", &nms);
  m.def("roi_align_forward", &roi_align_forward);
  m.def("roi_align_backward", &roi_align_backward);
  m.def("sigmoid_focalloss_forward", &sigmoid_focalloss_forward);
  m.def("sigmoid_focalloss_backward", &sigmoid_focalloss_backward);
  m.def("deform_conv_forward", &deform_conv_forward);
  m.def("deform_conv_backward_input", &deform_conv_backward_input);
  m.def("deform_conv_backward_parameters", &deform_conv_backward_parameters);
}
