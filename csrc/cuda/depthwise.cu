// Depthwise Conv3d. Neighbouring threads follow the axis that is contiguous in memory, x or the
// channel, so that both memory formats coalesce. Each thread walks down y, where it can keep a
// value in a register for the three taps that use it. Reuse along z and x is left to L1.
#include "common/depthwise.h"

#include "cuda/block.cuh"
#include "cuda/resident.cuh"

constexpr int kThreads = 128;
constexpr int kStrip = 8;  // rows of the target for each thread
constexpr int kRun = 32;   // rows of the gradient that a thread sums in one walk

struct CorrelateStrips {
  Correlation correlation;
  const void* weight;
  const void* bias;
  int channels_last;
};

struct SumRuns {
  Correlation correlation;
  void* sums;
  int parts;
  int across;  // the channels of a block: a power of two, at most a warp
};

// The offset of a position along an axis of the source, or -1 if it reads as zero.
INLINE Index offset_of(const Correlation& c, int axis, int position) {
  const unsigned spacing = c.spacing[axis], at = position;
  const unsigned index = spacing <= 2 ? at >> (spacing - 1) : at / spacing;
  const bool real = position >= 0 && index * spacing == at && index < unsigned(c.source.size[axis]);
  return real ? index * c.source.stride[axis] : -1;
}

// Whether the next row of the target reads the same rows of the source, moved on by one tap.
INLINE bool slides(const Correlation& c) { return c.stride[1] == c.dilation[1] && c.kernel[1] > 1; }

struct Strip {
  Index batch;
  int channel, copy, z, y, x;
};

// Adds kRows rows of the filter, from `first` on, to a strip. Only a sliding filter has several.
template <class T, int kRows>
INLINE void add_rows(const CorrelateStrips& a, const Strip& strip, int first,
                     Wide<T> (&sums)[kStrip]) {
  using W = Wide<T>;
  const Correlation& c = a.correlation;
  Index rows[kStrip + kRows - 1];
#pragma unroll
  for (int i = 0; i < kStrip + kRows - 1; ++i) {
    // Rows past the target's end are not stored. Holding them back keeps the product in range.
    const int y = smaller(strip.y + i, c.target.size[1] + kRows - 2);
    rows[i] = offset_of(c, 1, y * c.stride[1] + c.origin[1] + first * c.dilation[1]);
  }
  for (int from = 0; from < c.source.copies; ++from)
    for (int tap_z = 0; tap_z < c.kernel[0]; ++tap_z) {
      const Index z = offset_of(c, 0, strip.z * c.stride[0] + c.origin[0] + tap_z * c.dilation[0]);
      if (z < 0) continue;
      for (int tap_x = 0; tap_x < c.kernel[2]; ++tap_x) {
        const Index x =
            offset_of(c, 2, strip.x * c.stride[2] + c.origin[2] + tap_x * c.dilation[2]);
        if (x < 0) continue;
        const T* column = c.source.at<T>(strip.batch, strip.channel, from) + z + x;
        W values[kStrip + kRows - 1];
#pragma unroll
        for (int i = 0; i < kStrip + kRows - 1; ++i)
          values[i] = rows[i] < 0 ? 0 : widen(column[rows[i]]);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const int tap = (tap_z * c.kernel[1] + first + row) * c.kernel[2] + tap_x;
          const Index index = c.weight_index(tap, from + strip.copy, strip.channel);
          const W weight = static_cast<const W*>(a.weight)[index];
#pragma unroll
          for (int i = 0; i < kStrip; ++i) sums[i] = multiply_add(values[i + row], weight, sums[i]);
        }
      }
    }
}

template <class T>
INLINE void depthwise_strips(const CorrelateStrips& a) {
  using W = Wide<T>;
  const Correlation& c = a.correlation;
  const unsigned outputs = c.channels * c.target.copies;
  unsigned long long index = Index(blockIdx.x) * kThreads + threadIdx.x;
  unsigned output = a.channels_last ? take(index, outputs) : 0;
  Strip strip;
  strip.x = take(index, c.target.size[2]);
  strip.y = take(index, (c.target.size[1] + kStrip - 1) / kStrip) * kStrip;
  strip.z = take(index, c.target.size[0]);
  if (!a.channels_last) output = take(index, outputs);
  strip.channel = output / c.target.copies;
  strip.copy = output % c.target.copies;
  strip.batch = index;
  if (strip.batch >= c.batch) return;

  W sums[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) sums[i] = a.bias ? static_cast<const W*>(a.bias)[output] : 0;
  int row = 0;
  for (; slides(c) && row + 3 <= c.kernel[1]; row += 3) add_rows<T, 3>(a, strip, row, sums);
  for (; row < c.kernel[1]; ++row) add_rows<T, 1>(a, strip, row, sums);

  const Volume& target = c.target;
  T* to = target.at<T>(strip.batch, strip.channel, strip.copy) + strip.z * target.stride[0] +
          strip.x * target.stride[2];
#pragma unroll
  for (int i = 0; i < kStrip; ++i)
    if (strip.y + i < target.size[1]) to[(strip.y + i) * target.stride[1]] = narrow<T>(sums[i]);
}

// Three by three taps of one plane of one filter, from (y, x) on. Some may lie past its edge.
struct Patch {
  int channel, copy, z, y, x;
};

constexpr int kPatchSums = 10;  // the nine taps, and the bias

// Adds one run of rows of the gradient, at one z and x, to the sums of a patch.
template <class T>
INLINE void add_run(const Correlation& c, const Patch& patch, unsigned long long index,
                    Wide<T> (&sums)[kPatchSums]) {
  using W = Wide<T>;
  const Volume& target = c.target;
  const int x = take(index, target.size[2]);
  const int top = take(index, (target.size[1] + kRun - 1) / kRun) * kRun;
  const int z = take(index, target.size[0]), bottom = smaller(top + kRun, target.size[1]);
  const T* source = c.source.at<T>(index, patch.channel, 0);
  const T* grads =
      target.at<T>(index, patch.channel, patch.copy) + z * target.stride[0] + x * target.stride[2];
  const Index plane = offset_of(c, 0, z * c.stride[0] + c.origin[0] + patch.z * c.dilation[0]);
  Index columns[3];
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const bool needed = plane >= 0 && patch.x + j < c.kernel[2];
    columns[j] =
        needed ? offset_of(c, 2, x * c.stride[2] + c.origin[2] + (patch.x + j) * c.dilation[2])
               : -1;
  }
  W values[3][3] = {};
  for (int y = top; y < bottom; ++y) {
    const bool known = slides(c) && y > top;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (known && i < 2) {
#pragma unroll
        for (int j = 0; j < 3; ++j) values[i][j] = values[i + 1][j];
      } else if (slides(c) || patch.y + i < c.kernel[1]) {
        const Index row =
            offset_of(c, 1, y * c.stride[1] + c.origin[1] + (patch.y + i) * c.dilation[1]);
#pragma unroll
        for (int j = 0; j < 3; ++j)
          values[i][j] = (row | columns[j]) < 0 ? 0 : widen(source[plane + row + columns[j]]);
      }
    }
    const W grad = widen(grads[y * target.stride[1]]);
#pragma unroll
    for (int i = 0; i < 9; ++i) sums[i] = multiply_add(values[i / 3][i % 3], grad, sums[i]);
    sums[9] += grad;
  }
}

// A block sums one patch for `across` channels, over one part of the positions. Patches change
// fastest, so that the blocks which read the same data run together and find it in L2.
template <class T>
INLINE void depthwise_filter_runs(const SumRuns& a) {
  using W = Wide<T>;
  constexpr int kWarps = kThreads / kWarp;
  const Correlation& c = a.correlation;
  const int outputs = c.channels * c.target.copies, lane = threadIdx.x % a.across;
  const int slot = threadIdx.x / a.across, slots = kThreads / a.across;
  unsigned long long index = blockIdx.x;
  Patch patch;
  patch.x = 3 * take(index, (c.kernel[2] + 2) / 3);
  patch.y = 3 * take(index, (c.kernel[1] + 2) / 3);
  patch.z = take(index, c.kernel[0]);
  const int output = take(index, (outputs + a.across - 1) / a.across) * a.across + lane;
  patch.channel = output / c.target.copies;
  patch.copy = output % c.target.copies;
  const Index part = index;

  W sums[kPatchSums] = {};
  const Index runs =
      c.batch * c.target.size[0] * divide_up(c.target.size[1], kRun) * c.target.size[2];
  for (Index run = part * slots + slot; output < outputs && run < runs;
       run += Index(a.parts) * slots)
    add_run<T>(c, patch, run, sums);

  __shared__ W of_warp[kPatchSums][kWarps][kWarp];
#pragma unroll
  for (int i = 0; i < kPatchSums; ++i) {
    for (int distance = kWarp / 2; distance >= a.across; distance /= 2)
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    of_warp[i][threadIdx.x / kWarp][threadIdx.x % kWarp] = sums[i];
  }
  __syncthreads();
  for (int i = slot; output < outputs && i < kPatchSums; i += slots) {
    const int y = patch.y + i / 3, x = patch.x + i % 3;
    const bool is_bias = i == 9;
    if (is_bias ? patch.z + patch.y + patch.x > 0 : y >= c.kernel[1] || x >= c.kernel[2]) continue;
    W total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += of_warp[i][warp][lane];
    const int tap = is_bias ? c.taps() : (patch.z * c.kernel[1] + y) * c.kernel[2] + x;
    static_cast<W*>(a.sums)[c.sum_index(part, tap, patch.copy, patch.channel)] = total;
  }
}
