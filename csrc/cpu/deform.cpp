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

// Calls visit(channel, place in the columns, count) for each vector of channels. A constant count
// makes loads cheap.
template <class T, class Visit>
INLINE void each_vector(Slices slices, const Visit& visit) {
  Index gap = 0;
  int c = 0;
  do {
    const int end = c + slices.width;
    for (; c + kLanes<T> <= end; c += kLanes<T>) visit(c, c + gap, kLanes<T>);
    if (c + kLanes<T> / 2 == end) visit(c, c + gap, kLanes<T> / 2);
    else if (c < end) visit(c, c + gap, end - c);
    c = end;
    gap += slices.stride - slices.width;
  } while (c < slices.channels);
}

// Writes one sample's columns. Each vector's corners go to see(place, count, corners) first.
template <class T, class See>
INLINE void blend(const T* image, const Cell<Wide<T>>& cell, Slices slices, Wide<T>* row, See see) {
  Vector<T> weights[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) weights[i] = splat(cell.weight(i));
  const auto run = [&](bool all_inside) ALWAYS {
    each_vector<T>(slices, [&](int c, Index place, int count) ALWAYS {
      Vector<T> corners[4], sum{};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        corners[i] =
            all_inside || cell.inside[i] ? load(image + cell.at[i] + c, count) : Vector<T>{};
        sum = multiply_add(corners[i], weights[i], sum);
      }
      see(place, count, corners);
      store(row + place, sum, count);
    });
  };
  cell.inside[0] && cell.inside[3] ? run(true) : run(false);
}

template <class T>
void deform_sample(const SampleArgs& a, int threads) {
  using W = Wide<T>;
  const T* image = static_cast<const T*>(a.samples.image);
  W* columns = static_cast<W*>(a.columns);
  const Slices slices(a.samples);
  share_samples<W>(a.samples, threads, [=](Index, const Cell<W>& cell) ALWAYS {
    blend(image, cell, slices, columns + cell.column, [](Index, int, const Vector<T>*) {});
  });
}

template <class T>
void deform_differentiate(const DifferentiateArgs& a, int threads) {
  using W = Wide<T>;
  using V = Vector<T>;
  const T* image = static_cast<const T*>(a.samples.image);
  const Slices slices(a.samples);
  share_samples<W>(a.samples, threads, [=](Index sample, const Cell<W>& cell) ALWAYS {
    W* row = static_cast<W*>(a.columns) + cell.column;
    V sums[4] = {};
    blend(image, cell, slices, row, [&](Index place, int count, const V* corners) ALWAYS {
      const V grad = load(row + place, count);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] = multiply_add(corners[i], grad, sums[i]);
    });
    const Slopes<V> lanes = slopes_of(cell, sums);
    write_gradients<W>(
        a, sample, cell.mask,
        {sum_of_lanes(lanes.value), sum_of_lanes(lanes.down), sum_of_lanes(lanes.right)});
  });
}

// Adds the shares that fall on rows [top, bottom) of the batch's images, stacked on one another.
template <class W>
void scatter_to_rows(const ScatterArgs& a, Index top, Index bottom) {
  const Samples s = a.samples;
  const Index height = s.size[0], area = Index(s.output_size[0]) * s.output_size[1];
  const W* columns = static_cast<const W*>(a.columns);
  W* d_image = static_cast<W*>(a.d_image);
  for (Index image = top / height; image * height < bottom; ++image) {
    const Index low = top - image * height, high = bottom - image * height;
    const int begin = larger<Index>(image * area - s.first, 0);
    const int end = smaller<Index>((image + 1) * area - s.first, s.pixels);
    each_sample<W>(s, begin, end, [&](Index, const Cell<W>& cell) ALWAYS {
      if (cell.y + 1 < low || cell.y >= high) return;
      const W* row = columns + cell.column;
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        if (!cell.inside[i] || cell.y + i / 2 < low || cell.y + i / 2 >= high) continue;
        const Vector<W> weight = splat(cell.weight(i));
        W* to = d_image + cell.at[i];
        each_vector<W>(Slices(s), [&](int c, Index place, int count) ALWAYS {
          const Vector<W> grad = load(row + place, count);
          store(to + c, multiply_add(grad, weight, load(to + c, count)), count);
        });
      }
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
  parallel_for(threads, threads, [&](Index band) {
    if (border(band) < border(band + 1))
      scatter_to_rows<Wide<T>>(a, border(band), border(band + 1));
  });
}
