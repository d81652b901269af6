// Depthwise Conv3d. Neighbouring threads follow the axis that is contiguous in memory, x or the
// channel, so that both memory formats coalesce. Each thread walks down y, where it can keep a
// value in a register for the three taps that use it. Reuse along z and x is left to L1.
// Where channels are adjacent and aligned, a thread takes kWidth of them in each access.
#include "common/depthwise.h"

#include "cuda/block.cuh"
#include "cuda/resident.cuh"

constexpr int kThreads = 128;
constexpr int kRun = 32;  // rows of the gradient that a thread sums in one walk
// Rows of the target for each thread. With several channels, more would not fit in registers.
template <int kWidth> constexpr int kStripOf = kWidth == 1 ? 8 : 4;

// Adjacent channels, which the compiler moves in one access because of their alignment.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Lanes {
  T lane[kWidth];
};

// The channels at `from + offset`, widened, or zeros if the offset is negative.
template <int kWidth, class T>
INLINE Lanes<Wide<T>, kWidth> load_lanes(const T* from, Index offset) {
  Lanes<T, kWidth> stored = {};
  if (offset >= 0) stored = *reinterpret_cast<const Lanes<T, kWidth>*>(from + offset);
  Lanes<Wide<T>, kWidth> wide;
#pragma unroll
  for (int l = 0; l < kWidth; ++l) wide.lane[l] = widen(stored.lane[l]);
  return wide;
}

template <class V>
INLINE void add_product(V& sum, const V& a, const V& b) {
#pragma unroll
  for (unsigned l = 0; l < sizeof(V) / sizeof(sum.lane[0]); ++l)
    sum.lane[l] = multiply_add(a.lane[l], b.lane[l], sum.lane[l]);
}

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
  int across;  // the threads of a block along the channels: a power of two, at most a warp
};

template <> constexpr int kResident<SumRuns> = 3;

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
template <class T, int kWidth, int kRows, int kStrip>
INLINE void add_rows(const CorrelateStrips& a, const Strip& strip, int first,
                     Lanes<Wide<T>, kWidth> (&sums)[kStrip]) {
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
        Lanes<W, kWidth> values[kStrip + kRows - 1];
#pragma unroll
        for (int i = 0; i < kStrip + kRows - 1; ++i)
          values[i] = load_lanes<kWidth>(column, rows[i]);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const int tap = (tap_z * c.kernel[1] + first + row) * c.kernel[2] + tap_x;
          const Index index = c.weight_index(tap, from + strip.copy, strip.channel);
          const auto weight = load_lanes<kWidth>(static_cast<const W*>(a.weight) + index, 0);
#pragma unroll
          for (int i = 0; i < kStrip; ++i) add_product(sums[i], values[i + row], weight);
        }
      }
    }
}

template <class T, int kWidth>
INLINE void depthwise_strips(const CorrelateStrips& a) {
  using W = Wide<T>;
  constexpr int kStrip = kStripOf<kWidth>;
  const Correlation& c = a.correlation;
  const unsigned outputs = c.channels * c.target.copies;
  unsigned long long index = Index(blockIdx.x) * kThreads + threadIdx.x;
  unsigned output = a.channels_last ? take(index, outputs / kWidth) * kWidth : 0;
  Strip strip;
  strip.x = take(index, c.target.size[2]);
  strip.y = take(index, (c.target.size[1] + kStrip - 1) / kStrip) * kStrip;
  strip.z = take(index, c.target.size[0]);
  if (!a.channels_last) output = take(index, outputs);
  strip.channel = output / c.target.copies;
  strip.copy = output % c.target.copies;
  strip.batch = index;
  if (strip.batch >= c.batch) return;

  Lanes<W, kWidth> sums[kStrip];
  const auto bias = load_lanes<kWidth>(static_cast<const W*>(a.bias), a.bias ? Index(output) : -1);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) sums[i] = bias;
  int row = 0;
  for (; slides(c) && row + 3 <= c.kernel[1]; row += 3) add_rows<T, kWidth, 3>(a, strip, row, sums);
  for (; row < c.kernel[1]; ++row) add_rows<T, kWidth, 1>(a, strip, row, sums);

  const Volume& target = c.target;
  T* to = target.at<T>(strip.batch, strip.channel, strip.copy) + strip.z * target.stride[0] +
          strip.x * target.stride[2];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    Lanes<T, kWidth> stored;
#pragma unroll
    for (int l = 0; l < kWidth; ++l) stored.lane[l] = narrow<T>(sums[i].lane[l]);
    if (strip.y + i < target.size[1])
      *reinterpret_cast<Lanes<T, kWidth>*>(to + (strip.y + i) * target.stride[1]) = stored;
  }
}

// Three by three taps of one plane of one filter, from (y, x) on. Some may lie past its edge.
struct Patch {
  int channel, copy, z, y, x;
};

constexpr int kPatchSums = 10;  // the nine taps, and the bias

// Adds one run of rows of the gradient, at one z and x, to the sums of a patch.
template <class T, int kWidth>
INLINE void add_run(const Correlation& c, const Patch& patch, unsigned long long index,
                    Lanes<Wide<T>, kWidth> (&sums)[kPatchSums]) {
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
  Lanes<W, kWidth> values[3][3] = {};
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
        for (int j = 0; j < 3; ++j) {
          const Index offset = (row | columns[j]) < 0 ? -1 : plane + row + columns[j];
          values[i][j] = load_lanes<kWidth>(source, offset);
        }
      }
    }
    const auto grad = load_lanes<kWidth>(grads + y * target.stride[1], 0);
#pragma unroll
    for (int i = 0; i < 9; ++i) add_product(sums[i], values[i / 3][i % 3], grad);
#pragma unroll
    for (int l = 0; l < kWidth; ++l) sums[9].lane[l] += grad.lane[l];
  }
}

// A block sums one patch for across * kWidth channels, over one part of the positions. Patches
// change fastest, so that the blocks which read the same data run together and find it in L2.
template <class T, int kWidth>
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
  const int groups = (outputs / kWidth + a.across - 1) / a.across;
  const int output = (take(index, groups) * a.across + lane) * kWidth;
  patch.channel = output / c.target.copies;
  patch.copy = output % c.target.copies;
  const Index part = index;

  Lanes<W, kWidth> sums[kPatchSums] = {};
  const Index runs =
      c.batch * c.target.size[0] * divide_up(c.target.size[1], kRun) * c.target.size[2];
  for (Index run = part * slots + slot; output < outputs && run < runs;
       run += Index(a.parts) * slots)
    add_run<T, kWidth>(c, patch, run, sums);

  __shared__ W of_warp[kPatchSums * kWidth][kWarps][kWarp];
#pragma unroll
  for (int k = 0; k < kPatchSums * kWidth; ++k) {
    W sum = sums[k / kWidth].lane[k % kWidth];
    for (int distance = kWarp / 2; distance >= a.across; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    of_warp[k][threadIdx.x / kWarp][threadIdx.x % kWarp] = sum;
  }
  __syncthreads();
  for (int k = slot; output < outputs && k < kPatchSums * kWidth; k += slots) {
    const int i = k / kWidth, y = patch.y + i / 3, x = patch.x + i % 3;
    const bool is_bias = i == 9;
    if (is_bias ? patch.z + patch.y + patch.x > 0 : y >= c.kernel[1] || x >= c.kernel[2]) continue;
    W total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += of_warp[k][warp][lane];
    const int tap = is_bias ? c.taps() : (patch.z * c.kernel[1] + y) * c.kernel[2] + x;
    static_cast<W*>(a.sums)[c.sum_index(part, tap, patch.copy, patch.channel + k % kWidth)] = total;
  }
}
