// Deformable sampling with channels in the lanes. The columns are wide, since most CPUs multiply
// 16-bit matrices slowly. No result depends on the number of threads.
#include "common/deform.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

#define ALWAYS __attribute__((always_inline))

// Calls visit(sample, cell) for each sample of some pixels, in order.
template <class W, class Visit>
INLINE void each_sample(const Samples& s, int begin, int end, const Visit& visit) {
  for (int pixel = begin; pixel < end; ++pixel) {
    const Anchor anchor = anchor_of(s, pixel);
    for (int group = 0; group < s.groups; ++group) each_tap<W>(s, pixel, anchor, group, visit);
  }
}

// The same for all pixels, on several threads.
template <class W, class Visit>
INLINE void share_samples(const Samples& samples, int threads, const Visit& visit) {
  constexpr int kPixels = 16;
  parallel_for(threads, divide_up(samples.pixels, kPixels), [&](Index run) {
    const Samples s = samples;  // a copy, which no store can be suspected of changing
    each_sample<W>(s, run * kPixels, smaller<Index>((run + 1) * kPixels, s.pixels), visit);
  });
}

// How the channels of a sample lie in the columns.
struct Slices {
  int channels, width;
  Index stride;

  INLINE explicit Slices(const Samples& s)
      : channels(s.channels), width(s.slice), stride(s.slice_stride()) {}
};

// `load`, but half a vector is put together in registers. By way of memory it would stall the CPU.
template <class T>
INLINE Vector<T> load_channels(const T* from, int count) {
  if (count != kLanes<T> / 2) return load(from, count);
  Words raw{};
#pragma GCC unroll 8
  for (int i = 0; i < int(kLanes<T> * sizeof(T) / 8); ++i)
    raw[i] = read_lanes<unsigned>(reinterpret_cast<const char*>(from) + 4 * i, 4);
  T whole[kLanes<T>];
  write_lanes(whole, raw, kLanes<T>);
  return load(whole);
}

// Where a vector of channels is in a sample's row of the columns, if it lies within one slice.
struct Together {
  Index place;

  template <class W>
  INLINE Vector<W> read(const W* row, int count) const {
    return load_channels(row + place, count);
  }

  template <class W>
  INLINE void write(W* row, Vector<W> values, int count) const {
    store(row + place, values, count);
  }
};

// The same for a vector that spans several slices.
template <class W>
struct Apart {
  Index places[kLanes<W>];

  INLINE Vector<W> read(const W* row, int count) const {
    Vector<W> values{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<W>; ++lane)
      if (lane < count) values[lane] = row[places[lane]];
    return values;
  }

  INLINE void write(W* row, Vector<W> values, int count) const {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<W>; ++lane)
      if (lane < count) row[places[lane]] = values[lane];
  }
};

// Calls visit(channel, where, count) for each vector of channels. A constant count makes loads
// cheap. Without kSliced, one slice holds all the channels.
template <class T, bool kSliced, class Visit>
INLINE void each_vector(Slices slices, const Visit& visit) {
  constexpr int kCount = kLanes<T>;
  const int channels = slices.channels;
  int c = 0;
  if constexpr (!kSliced) {
    for (; c + kCount <= channels; c += kCount) visit(c, Together{c}, kCount);
    if (c + kCount / 2 == channels) visit(c, Together{c}, kCount / 2);
    else if (c < channels) visit(c, Together{c}, channels - c);
  } else if (slices.width % kCount == 0) {
    for (Index start = 0; c < channels; start += slices.stride)
      for (int within = 0; within < slices.width; within += kCount, c += kCount)
        visit(c, Together{start + within}, kCount);
  } else {
    // A partial vector for each slice would cost more than moving single lanes does.
    Index start = 0;
    for (int within = 0; c < channels; c += kCount) {
      Apart<Wide<T>> where;
#pragma GCC unroll 16
      for (int lane = 0; lane < kCount; ++lane) {
        where.places[lane] = start + within;
        if (++within == slices.width) within = 0, start += slices.stride;
      }
      if (c + kCount <= channels) visit(c, where, kCount);
      else visit(c, where, channels - c);
    }
  }
}

INLINE bool is_sliced(const Samples& s) { return s.slice < s.channels; }

// Writes one sample's columns. Each vector's corners go to see(where, count, corners) first.
template <bool kSliced, class T, class See>
INLINE void blend(const T* image, const Cell<Wide<T>>& cell, Slices slices, Wide<T>* row, See see) {
  Vector<T> weights[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) weights[i] = splat(cell.weight(i));
  const auto run = [&](bool all_inside) ALWAYS {
    each_vector<T, kSliced>(slices, [&](int c, const auto& where, int count) ALWAYS {
      Vector<T> corners[4], sum{};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const bool inside = all_inside || cell.inside[i];
        corners[i] = inside ? load_channels(image + cell.at[i] + c, count) : Vector<T>{};
        sum = multiply_add(corners[i], weights[i], sum);
      }
      see(where, count, corners);
      where.write(row, sum, count);
    });
  };
  cell.inside[0] && cell.inside[3] ? run(true) : run(false);
}

template <class T, bool kSliced>
void sample_all(const SampleArgs& a, int threads) {
  using W = Wide<T>;
  const T* image = static_cast<const T*>(a.samples.image);
  W* columns = static_cast<W*>(a.columns);
  const Slices slices(a.samples);
  share_samples<W>(a.samples, threads, [=](Index sample, const Cell<W>& cell) ALWAYS {
    W* row = columns + (kSliced ? cell.column : sample * slices.channels);
    blend<kSliced>(image, cell, slices, row, [](const auto&...) {});
  });
}

template <class T>
void deform_sample(const SampleArgs& a, int threads) {
  (is_sliced(a.samples) ? sample_all<T, true> : sample_all<T, false>)(a, threads);
}

template <class T, bool kSliced>
void differentiate_all(const DifferentiateArgs& a, int threads) {
  using W = Wide<T>;
  using V = Vector<T>;
  const T* image = static_cast<const T*>(a.samples.image);
  const Slices slices(a.samples);
  share_samples<W>(a.samples, threads, [=](Index sample, const Cell<W>& cell) ALWAYS {
    W* row = static_cast<W*>(a.columns) + (kSliced ? cell.column : sample * slices.channels);
    V sums[4] = {};
    const auto add_products = [&](const auto& where, int count, const V* corners) ALWAYS {
      const V grad = where.read(row, count);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] = multiply_add(corners[i], grad, sums[i]);
    };
    blend<kSliced>(image, cell, slices, row, add_products);
    const Slopes<V> lanes = slopes_of(cell, sums);
    write_gradients<W>(
        a, sample, cell.mask,
        {sum_of_lanes(lanes.value), sum_of_lanes(lanes.down), sum_of_lanes(lanes.right)});
  });
}

template <class T>
void deform_differentiate(const DifferentiateArgs& a, int threads) {
  (is_sliced(a.samples) ? differentiate_all<T, true> : differentiate_all<T, false>)(a, threads);
}

// Adds the shares that fall on rows [top, bottom) of the batch's images, stacked on one another.
template <class W, bool kSliced>
void scatter_to_rows(const ScatterArgs& a, Index top, Index bottom) {
  const Samples s = a.samples;
  const Index height = s.size[0], area = Index(s.output_size[0]) * s.output_size[1];
  const W* columns = static_cast<const W*>(a.columns);
  W* d_image = static_cast<W*>(a.d_image);
  for (Index image = top / height; image * height < bottom; ++image) {
    const Index low = top - image * height, high = bottom - image * height;
    const int begin = larger<Index>(image * area - s.first, 0);
    const int end = smaller<Index>((image + 1) * area - s.first, s.pixels);
    each_sample<W>(s, begin, end, [&](Index sample, const Cell<W>& cell) ALWAYS {
      if (cell.y + 1 < low || cell.y >= high) return;
      const W* row = columns + (kSliced ? cell.column : sample * s.channels);
      bool is_ours[4];
      Vector<W> weights[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        is_ours[i] = cell.inside[i] && cell.y + i / 2 >= low && cell.y + i / 2 < high;
        weights[i] = splat(cell.weight(i));
      }
      each_vector<W, kSliced>(Slices(s), [&](int c, const auto& where, int count) ALWAYS {
        const Vector<W> grad = where.read(row, count);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (!is_ours[i]) continue;
          W* to = d_image + cell.at[i] + c;
          store(to, multiply_add(grad, weights[i], load_channels(to, count)), count);
        }
      });
    });
  }
}

// Each thread owns a band of rows, so there are no atomics and each pixel sums in sample order.
// Bands are cut where equal shares of the samples would fall without offsets.
template <class T>
void deform_scatter(const ScatterArgs& a, int threads) {
  const Samples& s = a.samples;
  const Index height = s.size[0];
  const auto border = [&](Index band) {
    if (band == 0) return anchor_of(s, 0).image * height;
    if (band == threads) return (anchor_of(s, s.pixels - 1).image + 1) * height;
    const Anchor anchor = anchor_of(s, band * s.pixels / threads);
    const Index middle = anchor.y + (s.kernel[0] - 1) * s.dilation[0] / 2;
    return anchor.image * height + smaller(larger<Index>(middle, 0), height);
  };
  using W = Wide<T>;
  const auto scatter = is_sliced(s) ? scatter_to_rows<W, true> : scatter_to_rows<W, false>;
  parallel_for(threads, threads, [&](Index band) {
    if (border(band) < border(band + 1)) scatter(a, border(band), border(band + 1));
  });
}
