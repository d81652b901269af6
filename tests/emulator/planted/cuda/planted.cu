// A correct sum, and the same sum with one bug of each kind that the emulator must find.
#include "cuda/block.cuh"

enum Bug {
  kNone,
  kMissingBarrier,
  kDivergentBarrier,
  kShuffleWithoutAllLanes,
  kUninitializedShared,
  kPlainAddAcrossBlocks,
  kReadPastTheEnd,
  kSharedPastTheEnd,
  kMisalignedVector,
  kIndexOverflow,
};

struct Planted {
  const float* values;
  float* total;
  int count;
  int bug;
};

INLINE void planted_sum(const Planted& args) {
  __shared__ float staged[64];
  const int bug = args.bug, thread = threadIdx.x, i = blockIdx.x * 64 + thread;
  const int end = bug == kReadPastTheEnd ? args.count + 1 : args.count;
  if (bug == kMisalignedVector) *args.total = reinterpret_cast<const float4*>(args.values + 1)->x;
  if (bug == kIndexOverflow) *args.total = (i + 1) * args.count * 10000000;

  if (i < end || bug != kUninitializedShared) staged[thread] = i < end ? args.values[i] : 0.0f;
  if (bug == kDivergentBarrier && thread == 5) return;
  if (bug != kMissingBarrier) __syncthreads();
  float value = staged[(bug == kSharedPastTheEnd ? 64 : 63) - thread];
  if (bug == kShuffleWithoutAllLanes && thread == 5) return;
  value = fold_block(value, [](float a, float b) { return a + b; });
  if (thread != 0) return;
  if (bug == kPlainAddAcrossBlocks) *args.total += value; else atomicAdd(args.total, value);
}
