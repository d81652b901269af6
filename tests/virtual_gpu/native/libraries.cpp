// The functions of cuBLAS, cuFFT and cuDNN whose answers torch reads. stubs.py makes the others.
#include <cudnn.h>
#include <dlfcn.h>

#include <string_view>

#include "stubs.h"

using namespace std::literals;
using Any = void*;  // a parameter that we do not read

// A function that reports through its last parameter how much memory it needs.
#define NEEDS_BYTES(count, name, ...) \
  DEFINE(name, __VA_ARGS__, size_t* bytes) { return *bytes = count, 0; }

DEFINE(cublasLtMatmulAlgoGetHeuristic, Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  *found = 1;
  return 0;
}

NEEDS_BYTES(0, cufftXtMakePlanMany, int, int, Any, Any, long, long, int, Any, long, long, int, long)

// torch compiles some elementwise kernels at first use. That takes long, and none would ever run.
// It looks NVRTC's functions up through this method. Our own package does not, and gets real ones.
namespace at {

struct DynamicLibrary {
  void* sym(const char* name);
};

void* DynamicLibrary::sym(const char* name) {
  if (name == "nvrtcCompileProgram"sv || name == "nvrtcGetCUBIN"sv)
    return reinterpret_cast<void*>(+[] { return 0; });
  if (name == "nvrtcGetCUBINSize"sv)
    return reinterpret_cast<void*>(+[](Any, size_t* bytes) { return *bytes = 1, 0; });
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* real = dlsym(torch, "_ZN2at14DynamicLibrary3symEPKc");
  return reinterpret_cast<void* (*)(DynamicLibrary*, const char*)>(real)(this, name);
}

}  // namespace at

// Convolutions and batch norm

template <class Ranking>
int offer_one_algorithm(int* found, Ranking* best) {
  *found = 1;
  *best = {.status = CUDNN_STATUS_SUCCESS, .determinism = CUDNN_DETERMINISTIC,
           .mathType = CUDNN_FMA_MATH};
  return 0;
}

#define CONVOLUTION(kind, Ranking)                                                             \
  NEEDS_BYTES(0, cudnnGetConvolution##kind##WorkspaceSize, Any, Any, Any, Any, Any, int)       \
  DEFINE(cudnnGetConvolution##kind##Algorithm_v7, Any, Any, Any, Any, Any, int, int* found,    \
         Ranking* best) {                                                                      \
    return offer_one_algorithm(found, best);                                                   \
  }                                                                                            \
  DEFINE(cudnnFindConvolution##kind##AlgorithmEx, Any, Any, Any, Any, Any, Any, Any, Any, int, \
         int* found, Ranking* best) {                                                          \
    return offer_one_algorithm(found, best);                                                   \
  }

CONVOLUTION(Forward, cudnnConvolutionFwdAlgoPerf_t)
CONVOLUTION(BackwardData, cudnnConvolutionBwdDataAlgoPerf_t)
CONVOLUTION(BackwardFilter, cudnnConvolutionBwdFilterAlgoPerf_t)

NEEDS_BYTES(0, cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, Any, int, int, Any, Any,
            Any, Any, Any)
NEEDS_BYTES(0, cudnnGetBatchNormalizationBackwardExWorkspaceSize, Any, int, int, Any, Any, Any, Any,
            Any, Any, Any)
NEEDS_BYTES(0, cudnnGetBatchNormalizationTrainingExReserveSpaceSize, Any, int, int, Any, Any)

// Recurrent layers

// The state of dropout and a call's reserve space each hold one seed: see values/recurrent.py.
NEEDS_BYTES(8, cudnnDropoutGetStatesSize, Any)

DEFINE(cudnnGetRNNTempSpaceSizes, Any, Any, int, Any, size_t* work, size_t* reserve) {
  *work = 8;
  if (reserve) *reserve = 8;
  return 0;
}

// Where each weight lies in the flat buffer: all matrices come first, then all biases. cuDNN
// counts each direction as a layer, and numbers a layer's matrices by gate: those for the input,
// those for the state, then the projection.
struct Rnn {
  int gates, directions, item_bytes, input, hidden, output, layers;

  bool is_projection(int id) const { return id == 2 * gates; }
  int matrices() const { return 2 * gates + (output != hidden); }
  int rows(int id) const { return is_projection(id) ? output : hidden; }

  int columns(int layer, int id) const {
    if (is_projection(id)) return hidden;
    if (id >= gates) return output;
    return layer < directions ? input : output * directions;
  }

  long matrix_offset(int layer, int id) const {
    long items = 0;
    for (int i = 0; i < layer * matrices() + id; ++i)
      items += long(rows(i % matrices())) * columns(i / matrices(), i % matrices());
    return items * item_bytes;
  }

  long bias_offset(int layer, int id) const {
    return matrix_offset(layers, 0) + long(layer * 2 * gates + id) * hidden * item_bytes;
  }
};

struct Shape {
  int rows, columns;
};

DEFINE(cudnnSetRNNDescriptor_v8, Rnn* rnn, int, cudnnRNNMode_t cell, int,
       cudnnDirectionMode_t direction, int, cudnnDataType_t type, int, int, int input, int hidden,
       int projected, int layers) {
  const int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  *rnn = {.gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1,
          .directions = directions,
          .item_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2,
          .input = input,
          .hidden = hidden,
          .output = projected ? projected : hidden,
          .layers = layers * directions};
  return 0;
}

DEFINE(cudnnGetRNNWeightSpaceSize, Any, const Rnn* rnn, size_t* bytes) {
  *bytes = rnn->bias_offset(rnn->layers, 0);
  return 0;
}

DEFINE(cudnnGetRNNWeightParams, Any, const Rnn* rnn, int layer, size_t, char* buffer, int id,
       Shape* matrix_shape, void** matrix, Shape* bias_shape, void** bias) {
  if (matrix_shape) *matrix_shape = {rnn->rows(id), rnn->columns(layer, id)};
  if (matrix) *matrix = buffer + rnn->matrix_offset(layer, id);
  if (bias_shape) *bias_shape = {rnn->hidden, 1};
  if (bias) *bias = buffer + rnn->bias_offset(layer, id);
  return 0;
}

DEFINE(cudnnGetTensorNdDescriptor, const Shape* shape, int, Any, int* dimensions, int* sizes) {
  *dimensions = 3;
  sizes[0] = 1;
  sizes[1] = shape->rows;
  sizes[2] = shape->columns;
  return 0;
}
