// What CUDA source expects of its compiler, for g++. It is included ahead of each .cu file.
#pragma once

#include <math.h>

#include "machine.h"

#define __CUDACC__ 1
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
// Blocks run one at a time, so one copy will do. The driver poisons it before each block.
#define __shared__ static
#define __syncthreads() emulator_barrier(__LINE__)

// Assigning a uint2 or a uint4 is one vector access, whose sectors the driver can count.
template <class Vector>
void emulator_assign(Vector* to, const Vector* from) {
  emulator_vector(from, sizeof(Vector));
  emulator_vector(to, sizeof(Vector));
  for (unsigned i = 0; i < sizeof(Vector) / sizeof(unsigned); ++i)
    reinterpret_cast<unsigned*>(to)[i] = reinterpret_cast<const unsigned*>(from)[i];
}

// With CUDA's alignment, so that UBSan reports the accesses that would fault on a GPU.
struct alignas(8) uint2 {
  unsigned x, y;
  void operator=(const uint2& from) { emulator_assign(this, &from); }
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
  void operator=(const uint4& from) { emulator_assign(this, &from); }
};

struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* from) { return *from; }

inline int emulator_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator_shuffle(mask, bits, source & 31);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator_lane() ^ distance);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
  const int lane = emulator_lane();
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = emulator_lane();
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator_ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator_ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator_ballot(mask, !vote) == 0; }

template <class T, class Change>
__attribute__((no_sanitize("thread"), noinline)) T emulator_change(T* at, Change change) {
  emulator_atomic(at, sizeof(T));
  const T old = *at;
  *at = change(old);
  return old;
}

template <class T>
T atomicAdd(T* at, T x) {
  return emulator_change(at, [=](T v) { return v + x; });
}

template <class T>
T atomicOr(T* at, T x) {
  return emulator_change(at, [=](T v) { return v | x; });
}

template <class T>
T atomicExch(T* at, T x) {
  return emulator_change(at, [=](T) { return x; });
}

template <class T>
T atomicMax(T* at, T x) {
  return emulator_change(at, [=](T v) { return max(v, x); });
}

template <class T>
T atomicCAS(T* at, T expected, T x) {
  return emulator_change(at, [=](T v) { return v == expected ? x : v; });
}

// Describes an ENTRY to the driver, as the metadata of a real module does.
#define EXPORT(symbol, Args, threads, ...)                                     \
  extern "C" const EmulatedKernel symbol##_kernel = {                          \
      [](const void* args) { symbol(*static_cast<const Args*>(args)); }, sizeof(Args), threads};
