// Deformable sampling. A team of neighbouring threads takes one group of one pixel and splits its
// channels, so that it reads each corner, and writes each row of the columns, in one coalesced
// access. It walks through all the taps, which share its integer divisions and, mostly, their
// corners in L1. The columns have the image's type, for the tensor cores.
#include "common/deform.h"
#include "cuda/block.cuh"
#include "cuda/pack.cuh"
#include "cuda/resident.cuh"

constexpr int kThreads = 128;

template <class T>
INLINE bool can_pack(const Samples& s, const void* columns) {
  const Index addresses = reinterpret_cast<Index>(s.image) | reinterpret_cast<Index>(columns);
  return s.slice % kPacked<T> == 0 && addresses % 16 == 0;
}

// Which team of the grid this thread is in, and its place there.
struct Member {
  Index team;
  int lane, size;

  INLINE explicit Member(unsigned size)
      : team(Index(blockIdx.x) * (kThreads / size) + threadIdx.x / size),
        lane(threadIdx.x & (size - 1)),
        size(size) {}
};

INLINE bool has_work(const Samples& s, Member me) { return me.team < Index(s.pixels) * s.groups; }

template <class W, class Visit>
INLINE void each_tap_of(const Samples& s, unsigned team, const Visit& visit) {
  const int pixel = team / s.groups;
  each_tap<W>(s, pixel, anchor_of(s, pixel), team % s.groups, visit);
}

// Writes this thread's share of a sample's columns. With kSums, first adds the products of what
// they held with each corner to `sums`.
template <class T, int kCount, bool kSums>
INLINE void blend(const Samples& s, const Cell<Wide<T>>& cell, Member me, T* row,
                  Wide<T> (&sums)[4]) {
  using Channels = Pack<T, kCount>;
  const T* image = static_cast<const T*>(s.image);
  for (int c = me.lane * kCount; c < s.channels; c += me.size * kCount) {
    Channels corners[4], result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      corners[i] = cell.inside[i] ? Channels::read(image + cell.at[i] + c) : Channels{};
    T* at = row + s.place(c);
    const Channels grad = kSums ? Channels::read(at) : Channels{};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Wide<T> value = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        value = multiply_add(corners[i][k], cell.weight(i), value);
        if (kSums) sums[i] = multiply_add(corners[i][k], grad[k], sums[i]);
      }
      result.values[k] = narrow<T>(value);
    }
    result.write(at);
  }
}

template <class T, int kCount>
INLINE void sample_packs(const SampleArgs& a, Member me) {
  using W = Wide<T>;
  const Samples& s = a.samples;
  each_tap_of<W>(s, me.team, [&](Index, const Cell<W>& cell) {
    W unused[4] = {};
    blend<T, kCount, false>(s, cell, me, static_cast<T*>(a.columns) + cell.column, unused);
  });
}

template <class T>
INLINE void deform_sample(const SampleArgs& a) {
  const Member me(a.team);
  if (!has_work(a.samples, me)) return;
  if (can_pack<T>(a.samples, a.columns)) sample_packs<T, kPacked<T>>(a, me);
  else sample_packs<T, 1>(a, me);
}

// The sums over channels go through shuffles, so this needs no atomics and is deterministic.
template <class T, int kCount>
INLINE void differentiate_packs(const DifferentiateArgs& a, Member me) {
  using W = Wide<T>;
  const Samples& s = a.samples;
  // Spare threads stay, because a shuffle takes the whole warp.
  const bool active = has_work(s, me);
  each_tap_of<W>(s, active ? me.team : 0, [&](Index sample, const Cell<W>& cell) {
    T* row = static_cast<T*>(a.columns) + cell.column;
    W sums[4] = {};
    if (active) blend<T, kCount, true>(s, cell, me, row, sums);
    Slopes<W> slopes = slopes_of(cell, sums);
    for (int distance = me.size / 2; distance > 0; distance /= 2) {
      slopes.value += __shfl_xor_sync(kAllLanes, slopes.value, distance);
      slopes.down += __shfl_xor_sync(kAllLanes, slopes.down, distance);
      slopes.right += __shfl_xor_sync(kAllLanes, slopes.right, distance);
    }
    if (active && me.lane == 0) write_gradients(a, sample, cell.mask, slopes);
  });
}

template <class T>
INLINE void deform_differentiate(const DifferentiateArgs& a) {
  const Member me(a.team);
  if (can_pack<T>(a.samples, a.columns)) differentiate_packs<T, kPacked<T>>(a, me);
  else differentiate_packs<T, 1>(a, me);
}

// The input's gradient by atomics. L2 resolves them a 32-byte sector at a time, so neighbouring
// threads take neighbouring channels here, and no packs.
template <class T>
INLINE void deform_scatter(const ScatterArgs& a) {
  using W = Wide<T>;
  const Samples& s = a.samples;
  const Member me(a.team);
  if (!has_work(s, me)) return;
  W* d_image = static_cast<W*>(a.d_image);
  each_tap_of<W>(s, me.team, [&](Index, const Cell<W>& cell) {
    if (!cell.touches_image()) return;
    const T* row = static_cast<const T*>(a.columns) + cell.column;
    constexpr int kAhead = 4;  // loads in flight, which no compiler would move above an atomic
    for (int first = me.lane; first < s.channels; first += kAhead * me.size) {
      W grads[kAhead];
#pragma unroll
      for (int k = 0, c = first; k < kAhead; ++k, c += me.size)
        grads[k] = c < s.channels ? widen(row[s.place(c)]) : 0;
#pragma unroll
      for (int k = 0, c = first; k < kAhead; ++k, c += me.size)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (c < s.channels && cell.inside[i])
            atomicAdd(d_image + cell.at[i] + c, grads[k] * cell.weight(i));
    }
  });
}

// The input's gradient in a fixed order: each sample gets the key of its cell, torch sorts them,
// and each pixel sums the samples of the four cells around it. A plane is one group of one image,
// counted from the run's first image. Its cells start at (-1, -1).
INLINE Index key_of(const Samples& s, Index plane, int y, int x) {
  return (plane * (s.size[0] + 1) + y + 1) * (s.size[1] + 1) + x + 1;
}

struct KeyArgs {
  Samples samples;
  Index* keys;  // -1 for a sample that touches no pixel
};

template <class W>
INLINE void deform_keys(const KeyArgs& a) {
  const Samples& s = a.samples;
  const Member me(1);
  if (!has_work(s, me)) return;
  const Index image = anchor_of(s, me.team / s.groups).image - anchor_of(s, 0).image;
  const Index plane = image * s.groups + me.team % s.groups;
  each_tap_of<W>(s, me.team, [&](Index sample, const Cell<W>& cell) {
    a.keys[sample] = cell.touches_image() ? key_of(s, plane, cell.y, cell.x) : -1;
  });
}

struct GatherArgs {
  Samples samples;
  const void* columns;
  void* d_image;       // from the run's first image on
  const Index* order;  // the samples, sorted by key
  const int* starts;   // where each key starts in `order`
  int images, team;
};

template <class T, int kCount>
INLINE void gather(const GatherArgs& a, Member me, Index key) {
  using W = Wide<T>;
  const Samples& s = a.samples;
  const W* offset = static_cast<const W*>(s.offset);
  for (int c = me.lane * kCount; c < s.channels; c += me.size * kCount) {
    const T* columns = static_cast<const T*>(a.columns) + s.place(c);
    W sums[kCount] = {};
    bool any = false;
#pragma unroll 1
    for (int corner = 0; corner < 4; ++corner) {
      const int* start = a.starts + key - corner / 2 * (s.size[1] + 1) - corner % 2;
#pragma unroll 2
      for (int i = start[0], end = start[1]; i < end; ++i) {
        const Index sample = a.order[i];
        const Step<W> down(offset[2 * sample]), right(offset[2 * sample + 1]);
        const W mask = s.mask_of<W>(sample);
        const W weight = corner_weight(corner, down.fraction, right.fraction) * mask;
        const int tap = s.slice == s.channels ? 0 : unsigned(sample) % s.taps();
        const auto grad = Pack<T, kCount>::read(columns + s.column(sample, tap));
#pragma unroll
        for (int k = 0; k < kCount; ++k) sums[k] = multiply_add(grad[k], weight, sums[k]);
        any = true;
      }
    }
    if (!any) return;
    W* to = static_cast<W*>(a.d_image) + me.team * s.channels + c;
    constexpr int kWide = kCount == 1 ? 1 : kPacked<W>;
#pragma unroll
    for (int first = 0; first < kCount; first += kWide) {
      auto total = Pack<W, kWide>::read(to + first);
#pragma unroll
      for (int k = 0; k < kWide; ++k) total.values[k] += sums[first + k];
      total.write(to + first);
    }
  }
}

// One team for each group of each pixel.
template <class T>
INLINE void deform_gather(const GatherArgs& a) {
  const Samples& s = a.samples;
  const Member me(a.team);
  const Index pixel = me.team / s.groups, row = pixel / s.size[1], image = row / s.size[0];
  if (image >= a.images) return;
  const Index plane = image * s.groups + me.team % s.groups;
  const Index key = key_of(s, plane, row % s.size[0], pixel % s.size[1]);
  if (can_pack<T>(s, a.columns)) gather<T, kPacked<T>>(a, me, key);
  else gather<T, 1>(a, me, key);
}
