// What the threads of a block do together.
#pragma once

#include "common/base.h"

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// The fold of one value per lane, in every lane. The whole warp must call it.
template <class T, class Fold>
INLINE T fold_warp(T value, Fold fold) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = fold(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// The fold of one value per thread, in a fixed order, in every thread. The whole block must call
// it, and be one-dimensional and made of whole warps. T{} must be the identity of the fold.
template <class T, class Fold>
INLINE T fold_block(T value, Fold fold) {
  __shared__ T of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = fold_warp(value, fold);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarp ? of_warp[lane] : T{};
  __syncthreads();  // before a second call writes of_warp again
  return fold_warp(value, fold);
}
