// Scaled softmax with a row's columns in the lanes. A row is read from memory once, and stays in
// the cache for the later passes. No result depends on the number of threads.
#include "common/softmax.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

#define ALWAYS __attribute__((always_inline))

constexpr int kStep = kLanes<float>;

// Calls visit(column, count) for each vector of a row. A constant count makes loads cheap.
template <class Visit>
INLINE void each_vector(Index length, const Visit& visit) {
  Index c = 0;
  for (; c + kStep <= length; c += kStep) visit(c, kStep);
  if (c < length) visit(c, int(length - c));
}

INLINE Words load_bytes(const unsigned char* from, int count) {
  using Bytes = unsigned char __attribute__((vector_size(kStep)));
  const Bytes bytes = read_lanes<Bytes>(from, count);
#if defined(__AVX512F__)
  return bit_cast<Words>(_mm512_cvtepu8_epi32(bit_cast<__m128i>(bytes)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<Index>(bytes))));
#else
  return __builtin_convertvector(bytes, Words);
#endif
}

// exp(x) for x <= 0, as 2^n * exp(r) with |r| <= ln(2) / 2, where seven terms of the series leave
// an error of about one unit in the last place. Results below 2^-126 are zero, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
  constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the lowest bits
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRound));
  const Floats n = shifted - kRound;
  // ln(2) in two parts, of which the first is short enough for an exact product.
  Floats r = multiply_add(n, splat(-0.693115234375f), x);
  r = multiply_add(n, splat(-3.19461849e-5f), r);
  Floats series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
  series = multiply_add(series, r, splat(1.0f / 24));
  series = multiply_add(series, r, splat(1.0f / 6));
  series = multiply_add(series, r, splat(0.5f));
  series = multiply_add(series, r, splat(1.0f));
  series = multiply_add(series, r, splat(1.0f));
  const Floats power = bit_cast<Floats>((bits_of(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// The sum of term(column, count) over a row. Short runs are summed apart, so that small terms are
// not lost against the total of a long row.
template <class Term>
INLINE float sum_of(Index length, const Term& term) {
  constexpr Index kRun = 128 * kStep;
  Floats total{};
  for (Index first = 0; first < length; first += kRun) {
    Floats sum{};
    each_vector(smaller(kRun, length - first),
                [&](Index c, int count) ALWAYS { sum += term(first + c, count); });
    total += sum;
  }
  return sum_of_lanes(total);
}

template <class T>
INLINE void clear(T* row, Index begin, Index end) {
  if (begin < end) __builtin_memset(static_cast<void*>(row + begin), 0, (end - begin) * sizeof(T));
}

template <class T, bool kHasMask>
INLINE void softmax_row(const Rows rows, Index visible, const T* x, const unsigned char* mask, T* y,
                        float* scores) {
  Floats largest = splat(minus_infinity());
  Words open{};
  each_vector(visible, [&](Index c, int count) ALWAYS {
    Words used = ~Words{};
    if (count < kStep) used = bit_cast<Words>(lane_numbers() < unsigned(count));
    Floats score = load(x + c, count) * rows.scale;
    if (kHasMask) {
      const auto is_masked = load_bytes(mask + c, count) == 1;
      score = is_masked ? splat(kMasked) : score;
      open |= used & ~bit_cast<Words>(is_masked);
    }
    if (count < kStep) score = used != 0 ? score : splat(minus_infinity());
    largest = score > largest ? score : largest;
    store(scores + c, score);
  });
  float peak = largest[0];
  unsigned any_open = !kHasMask;
  for (int lane = 0; lane < kStep; ++lane) {
    peak = largest[lane] > peak ? largest[lane] : peak;
    any_open |= open[lane];
  }
  if (!any_open) return clear(y, 0, rows.length);

  const float share = 1 / sum_of(visible, [&](Index c, int) ALWAYS {
    const Floats weight = exponential(load(scores + c) - peak);
    store(scores + c, weight);
    return weight;
  });
  each_vector(visible, [&](Index c, int count) ALWAYS {
    store(y + c, load(scores + c) * share, count);
  });
  clear(y, visible, rows.length);
}

// Each band of rows has a row of the scratch space to itself.
template <class T>
void scaled_softmax(const SoftmaxArgs& a, int threads) {
  parallel_for(threads, a.bands, [=](Index band) {
    const Rows rows = a.rows;
    float* scores = a.scratch + band * divide_up(rows.length, 16) * 16;
    const Index end = rows.count * (band + 1) / a.bands;
    for (Index row = rows.count * band / a.bands; row < end; ++row) {
      const T* x = static_cast<const T*>(a.input) + row * rows.length;
      T* y = static_cast<T*>(a.output) + row * rows.length;
      if (a.mask) softmax_row<T, true>(rows, rows.visible(row), x, a.mask_of(row), y, scores);
      else softmax_row<T, false>(rows, rows.visible(row), x, nullptr, y, scores);
    }
  });
}

template <class T>
void scaled_softmax_gradient(const SoftmaxGradientArgs& a, int threads) {
  const Index run = divide_up(1 << 14, a.rows.length);
  parallel_for(threads, divide_up(a.rows.count, run), [=](Index index) {
    const Rows rows = a.rows;
    for (Index row = index * run; row < smaller((index + 1) * run, rows.count); ++row) {
      const T* dy = static_cast<const T*>(a.grad) + row * rows.length;
      const T* y = static_cast<const T*>(a.output) + row * rows.length;
      T* dx = static_cast<T*>(a.d_input) + row * rows.length;
      const Index visible = rows.visible(row);
      const float mean = sum_of(visible, [&](Index c, int count) ALWAYS {
        return load(dy + c, count) * load(y + c, count);
      });
      each_vector(visible, [&](Index c, int count) ALWAYS {
        store(dx + c, (load(dy + c, count) - mean) * load(y + c, count) * rows.scale, count);
      });
      clear(dx, visible, rows.length);
    }
  });
}
