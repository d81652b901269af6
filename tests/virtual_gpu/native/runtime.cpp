// A stand-in for the CUDA runtime and driver. Device memory is host memory.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "state.h"
#include "stubs.h"

using vgpu::timeline;

struct CUevent_st {
  long time = 0;
  bool captured = false;
  int polls = 0;
};

namespace {

constexpr int kMajor = 8, kMinor = 6;
constexpr size_t kMemory = 8L << 30;
constexpr int kPinned = -1;
// A host that does nothing but poll an event must see it arrive in the end.
constexpr int kMaxPolls = 1000;

struct Block {
  size_t size;
  int device;
};
auto& blocks = *new std::map<const char*, Block>;
std::atomic<int> devices_in_use = 1;  // a bit for each

thread_local int current_device;
thread_local cudaError_t last_error;
thread_local cudaStreamCaptureMode capture_mode;

cudaError_t fail(cudaError_t error) { return last_error = error; }

bool capture_forbids_it() {
  return timeline().graph && capture_mode != cudaStreamCaptureModeRelaxed;
}

cudaError_t wait_for(const long& time) {
  std::lock_guard held(timeline().lock);
  if (capture_forbids_it()) return fail(cudaErrorStreamCaptureUnsupported);
  ++vgpu_counts.waits;
  timeline().reach(time);
  return cudaSuccess;
}

cudaError_t allocate(void** address, size_t size, int device) {
  std::lock_guard held(timeline().lock);
  if (capture_forbids_it()) return fail(cudaErrorStreamCaptureUnsupported);
  if (posix_memalign(address, 512, size + 1)) return fail(cudaErrorMemoryAllocation);
  // NaN in every float type. The limit keeps the pages of a huge tensor untouched.
  std::memset(*address, 0xff, std::min<size_t>(size, 2 << 20));
  blocks[static_cast<char*>(*address)] = {size, device};
  return cudaSuccess;
}

cudaError_t launch() { return vgpu::launch() ? cudaSuccess : fail(cudaErrorNotSupported); }
bool touches_memory() { return !vgpu::dry && !vgpu::instant; }
int unsupported() { return cudaErrorNotSupported; }

}  // namespace

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  *count = vgpu::setting("VGPU_DEVICES", 2);
  if (visible && (!*visible || *visible == '-')) *count = 0;
  else if (visible) *count = std::min<int>(*count, 1 + std::count(visible, strchr(visible, 0), ','));
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  static const long count = vgpu::setting("VGPU_DEVICES", 2);
  if (device < 0 || device >= count) return fail(cudaErrorInvalidDevice);
  current_device = device;
  devices_in_use |= 1 << device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {
      .name = "Virtual GPU",
      .totalGlobalMem = kMemory,
      .sharedMemPerBlock = 48 << 10,
      .regsPerBlock = 65536,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {0x7fffffff, 65535, 65535},
      .major = kMajor,
      .minor = kMinor,
      .multiProcessorCount = 84,
      .maxThreadsPerMultiProcessor = 1536,
      .sharedMemPerMultiprocessor = 99 << 10,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlockOptin = 99 << 10,
      .maxBlocksPerMultiProcessor = 16,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor   ? kMajor
           : attribute == cudaDevAttrComputeCapabilityMinor ? kMinor
                                                            : 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  snprintf(text, length, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// Memory

cudaError_t cudaMalloc(void** address, size_t size) {
  return allocate(address, size, current_device);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, kPinned);
}

cudaError_t cudaFree(void* address) {
  std::lock_guard held(timeline().lock);
  blocks.erase(static_cast<char*>(address));
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  std::lock_guard held(timeline().lock);
  timeline().reach(timeline().queued);  // a copy may still be on its way there
  return cudaFree(address);
}

cudaError_t cudaMemGetInfo(size_t* left, size_t* total) {
  *left = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard held(timeline().lock);
  *attributes = {};
  const char* address = static_cast<const char*>(pointer);
  const auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return cudaSuccess;
  const auto& [start, block] = *std::prev(next);
  if (address < start + block.size) {
    attributes->type = block.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block.device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  ++(kind == cudaMemcpyHostToDevice   ? vgpu_counts.to_device
     : kind == cudaMemcpyDeviceToHost ? vgpu_counts.to_host
                                      : vgpu_counts.launches);
  vgpu::tick();
  if (touches_memory()) vgpu::enqueue(stream, [=] { std::memmove(to, from, size); });
  else if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, size);  // a status reads as success
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  vgpu_count_launch();
  if (touches_memory()) vgpu::enqueue(stream, [=] { std::memset(to, byte, size); });
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

CREATES(cudaStreamCreateWithPriority)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreate)
SUCCEEDS(cudaStreamDestroy)

cudaError_t cudaDeviceSynchronize() { return wait_for(timeline().queued); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaStreamQuery(cudaStream_t) {
  std::lock_guard held(timeline().lock);
  if (capture_forbids_it()) return fail(cudaErrorStreamCaptureUnsupported);
  timeline().reach(timeline().queued);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::lock_guard held(timeline().lock);
  *event = {timeline().queued, vgpu_is_capturing(stream) != 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  std::lock_guard held(timeline().lock);
  if (capture_forbids_it()) return fail(cudaErrorStreamCaptureUnsupported);
  if (++event->polls > kMaxPolls) timeline().reach(event->time);
  return event->time <= timeline().reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(event->time); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;  // scripts divide by it
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  std::lock_guard held(timeline().lock);
  if (!timeline().graph || !event->captured) return cudaSuccess;
  if (!stream) return fail(cudaErrorStreamCaptureImplicit);
  timeline().capturing.insert(stream);
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(capture_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::lock_guard held(timeline().lock);
  timeline().graph = new CUgraph_st;
  timeline().capturing = {stream};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  std::lock_guard held(timeline().lock);
  *graph = std::exchange(timeline().graph, nullptr);
  timeline().capturing.clear();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = vgpu_is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  std::lock_guard held(timeline().lock);
  if (id) *id = reinterpret_cast<size_t>(timeline().graph);  // graphs are never freed
  if (graph) *graph = timeline().graph;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  *ready = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t) {
  vgpu_count_launch();
  for (const vgpu::Work& work : reinterpret_cast<cudaGraph_t>(ready)->work) work();
  return cudaSuccess;
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

// Launches

DEFINE(cudaLaunchKernel) { return launch(); }
DEFINE(cudaLaunchKernelExC) { return launch(); }
DEFINE(__cudaLaunchKernel) { return launch(); }
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  constexpr int version = 10 * kMajor + kMinor;
  *attributes = {
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// The driver, as far as torch and the instant mode of our own kernels use it

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Once this succeeds, NVRTC looks for the driver's cache of compiled code, and crashes.
DEFINE(cuInit) { return vgpu::instant ? cudaSuccess : cudaErrorNoDevice; }
DEFINE(cuLaunchKernel) { return launch(); }
CREATES(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)

DEFINE(cuStreamIsCapturing, cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

DEFINE(cuDeviceGetAttribute, int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

DEFINE(cuCtxGetCurrent, void** context) {
  *context = &timeline();
  return cudaSuccess;
}

DEFINE(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = devices_in_use >> device & 1;
  return cudaSuccess;
}
