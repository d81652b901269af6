// A CUDA driver for two imaginary GPUs, compiled against the real cuda.h.
//
// It refuses what a real driver refuses, and also what a real one leaves undefined. A module image
// is text: the architecture, the path of a library, and the offset and size of each shared array.
#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "races.h"
#include "sectors.h"

struct CUctx_st {
  int capability;
  bool retained;
};

struct CUmod_st {
  CUcontext context;
  void* library;
  std::vector<std::pair<char*, long>> shared;
};

struct CUfunc_st {
  CUmodule module;
  const EmulatedKernel* kernel;
};

struct Launch {
  CUfunction function;
  uint3 grid, block;
  std::vector<char> arguments;
};

struct CUstream_st {
  CUcontext context;
  bool capturing;
  std::vector<Launch> graph;
};

// What tests set and read.
struct Controls {
  int reversed;           // the order of blocks and of threads
  int find_races;
  int only_last_blocks;   // if not 0, to reach the end of a huge tensor quickly
  int fail_next_load;     // with this CUresult
  int fail_next_launch;
  int launches;
  int count_sectors;
  int vector_bytes;       // that threads asked for
  int sector_bytes;       // that a GPU would move for those
  CUstream last_stream;
};

extern "C" {
Controls controls;
}

namespace {

// Handles differ from ordinals, so that a caller who confuses them fails.
constexpr CUdevice kFirstDevice = 100;
CUctx_st contexts[] = {{86}, {120}};
bool initialized;
std::mutex lock;
std::set<const void*> handles;
thread_local std::vector<CUcontext> stack;

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define ENTER()                     \
  std::lock_guard<std::mutex> held(lock); \
  REQUIRE(initialized, NOT_INITIALIZED)
#define ENTER_CONTEXT() \
  ENTER();              \
  REQUIRE(!stack.empty(), INVALID_CONTEXT)

CUcontext context_of(CUdevice device) {
  return unsigned(device - kFirstDevice) < 2 ? contexts + (device - kFirstDevice) : nullptr;
}

template <class T>
T* new_handle(T value) {
  T* handle = new T(value);
  handles.insert(handle);
  return handle;
}

bool is_usable(CUstream stream) {
  return !stream || (handles.count(stream) && stream->context == stack.back());
}

int captures;

CUresult take(int& injected) { return CUresult(std::exchange(injected, 0)); }

CUresult run(const Launch& launch) {
  blocks::kernel = launch.function->kernel;
  blocks::arguments = launch.arguments.data();
  blocks::fault.clear();
  races::enabled = controls.find_races;
  races::cells = {};
  sectors::enabled = controls.count_sectors;
  gridDim = launch.grid;
  blockDim = launch.block;
  const long count = long(gridDim.x) * gridDim.y * gridDim.z;
  const long last_only = controls.only_last_blocks;
  const long first = last_only ? std::max(0L, count - last_only) : 0;
  for (long i = first; i < count && blocks::fault.empty(); ++i) {
    const long block = races::block = controls.reversed ? first + count - 1 - i : i;
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                unsigned(block / gridDim.x / gridDim.y)};
    for (auto [address, bytes] : launch.function->module->shared) {
      std::fill_n(address, bytes, char(0xff));  // a NaN in every float type
      races::forget(address, bytes);
    }
    sectors::start_block();
    blocks::run(controls.reversed);
    if (sectors::enabled) {
      controls.vector_bytes += sectors::used;
      controls.sector_bytes += sectors::moved.size() * sectors::kBytes;
    }
  }
  return blocks::fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(error) {CUDA_ERROR_##error, "CUDA_ERROR_" #error}
  static const std::map<CUresult, const char*> names = {
      NAME(INVALID_VALUE),  NAME(OUT_OF_MEMORY),     NAME(NOT_INITIALIZED),
      NAME(INVALID_DEVICE), NAME(INVALID_IMAGE),     NAME(INVALID_CONTEXT),
      NAME(INVALID_HANDLE), NAME(NO_BINARY_FOR_GPU), NAME(UNSUPPORTED_PTX_VERSION),
      NAME(NOT_FOUND),      NAME(LAUNCH_FAILED),     NAME(STREAM_CAPTURE_UNSUPPORTED)};
  *name = names.count(error) ? names.at(error) : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER();
  REQUIRE(context_of(kFirstDevice + ordinal), INVALID_DEVICE);
  *device = kFirstDevice + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER();
  REQUIRE(context_of(device), INVALID_DEVICE);
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
  *value = major ? context_of(device)->capability / 10 : context_of(device)->capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER();
  REQUIRE(context_of(device), INVALID_DEVICE);
  *context = context_of(device);
  (*context)->retained = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE((context == contexts || context == contexts + 1) && context->retained, INVALID_CONTEXT);
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_CONTEXT();
  if (context) *context = stack.back();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER();
  *context = stack.empty() ? nullptr : stack.back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER_CONTEXT();
  REQUIRE(!captures, STREAM_CAPTURE_UNSUPPORTED);
  if (CUresult injected = take(controls.fail_next_load)) return injected;
  std::istringstream lines(static_cast<const char*>(image));
  std::string architecture, path;
  std::getline(lines, architecture);
  std::getline(lines, path);
  REQUIRE(architecture == "sm_" + std::to_string(stack.back()->capability), NO_BINARY_FOR_GPU);
  CUmod_st loaded = {stack.back(), dlopen(path.c_str(), RTLD_NOW)};
  link_map* map;
  REQUIRE(loaded.library && !dlinfo(loaded.library, RTLD_DI_LINKMAP, &map), INVALID_IMAGE);
  for (long offset, bytes; lines >> offset >> bytes;)
    loaded.shared.emplace_back(reinterpret_cast<char*>(map->l_addr) + offset, bytes);
  *module = new_handle(loaded);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER_CONTEXT();
  REQUIRE(handles.count(module) && module->context == stack.back(), INVALID_HANDLE);
  const void* kernel = dlsym(module->library, (name + std::string("_kernel")).c_str());
  REQUIRE(kernel, NOT_FOUND);
  *function = new_handle(CUfunc_st{module, static_cast<const EmulatedKernel*>(kernel)});
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER_CONTEXT();
  REQUIRE(is_usable(stream), INVALID_HANDLE);
  const bool active = stream && stream->capturing;
  *status = active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  ENTER_CONTEXT();
  REQUIRE(handles.count(function) && function->module->context == stack.back(), INVALID_HANDLE);
  REQUIRE(is_usable(stream), INVALID_HANDLE);
  const EmulatedKernel& kernel = *function->kernel;
  const long threads = long(block_x) * block_y * block_z;
  REQUIRE(grid_x && grid_y && grid_z && threads, INVALID_VALUE);
  REQUIRE(grid_x < 1u << 31 && grid_y < 1u << 16 && grid_z < 1u << 16, INVALID_VALUE);
  REQUIRE(threads <= blocks::kMaxThreads && threads <= kernel.max_threads, INVALID_VALUE);
  REQUIRE(kernel.argument_bytes <= 4096 && shared_bytes == 0, INVALID_VALUE);
  REQUIRE(parameters && parameters[0] && !extra, INVALID_VALUE);
  if (CUresult injected = take(controls.fail_next_launch)) return injected;

  const char* arguments = static_cast<const char*>(parameters[0]);
  const Launch launch = {function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                         {arguments, arguments + kernel.argument_bytes}};
  ++controls.launches;
  controls.last_stream = stream;
  if (!stream || !stream->capturing) return run(launch);
  stream->graph.push_back(launch);
  return CUDA_SUCCESS;
}

// Stand-ins for what torch does with streams and graphs.
extern "C" {

CUstream emulator_new_stream(int ordinal) { return new_handle(CUstream_st{contexts + ordinal}); }

void emulator_capture(CUstream stream, int on) {
  captures += on ? 1 : -1;
  stream->capturing = on;
}

CUresult emulator_replay(CUstream stream) {
  for (const Launch& launch : stream->graph)
    if (CUresult error = run(launch)) return error;
  return CUDA_SUCCESS;
}

const char* emulator_fault() { return blocks::fault.c_str(); }
}
