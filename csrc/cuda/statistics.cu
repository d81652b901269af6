#include "common/statistics.h"
#include "cuda/lists.cuh"

// One thread for each channel.
INLINE void merge_ranks(const MergeRanks& merge) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  if (channel < merge.channels) merge.run(channel);
}
