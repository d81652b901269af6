// Scaled softmax. A team of neighbouring threads takes one row, from a few lanes of a warp up to
// the whole block. Each thread holds its first packs in registers, so a row that fits is read once.
// The rest of a longer row is read again in each pass, from the cache.
#include "common/softmax.h"
#include "cuda/block.cuh"
#include "cuda/pack.cuh"
#include "cuda/resident.cuh"

constexpr int kThreads = 128;

// How many packs a thread holds.
template <int kCount>
constexpr int kHeld = kCount == 1 ? 16 : 4;

// One thread's part of a row: the packs that start at column(0), column(1) and so on. A spare team
// has an empty row, and stays for the shuffles and barriers.
template <int kCount>
struct Part {
  Index row, start, length, visible;
  int first, step;

  INLINE explicit Part(const Rows& rows)
      : row(Index(blockIdx.x) * (kThreads / rows.team) + threadIdx.x / rows.team),
        first((threadIdx.x & (rows.team - 1)) * kCount),
        step(rows.team * kCount) {
    const bool spare = row >= rows.count;
    if (spare) row = 0;
    start = row * rows.length;
    length = spare ? 0 : rows.length;
    visible = spare ? 0 : rows.visible(row);
  }

  INLINE int column(int pack) const { return first + pack * step; }

  // How many columns of the pack at c take part.
  INLINE int seen_from(Index c) const {
    return c < visible ? smaller<Index>(visible - c, kCount) : 0;
  }

  // Calls visit(column, values) for each pack that starts before `end`. Values that are not held
  // come from read(column).
  template <class Values, class Read, class Visit>
  INLINE void each(Index end, Values (&held)[kHeld<kCount>], Read read, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld<kCount>; ++i)
      if (column(i) < end) visit(column(i), held[i]);
#pragma unroll 1
    for (Index c = column(kHeld<kCount>); c < end; c += step) {
      Values values = read(c);
      visit(c, values);
    }
  }
};

// The fold of one value per thread of a team, in a fixed order. The whole block must call it. It is
// static so that each module that the emulator loads has shared memory of its own.
template <class Fold>
static INLINE float fold_team(float value, int team, Fold fold) {
  for (int distance = smaller(team, kWarp) / 2; distance > 0; distance /= 2)
    value = fold(value, __shfl_xor_sync(kAllLanes, value, distance));
  if (team <= kWarp) return value;
  __shared__ float of_warp[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  const int first = threadIdx.x / team * (team / kWarp);
  value = of_warp[first];
  for (int warp = 1; warp < team / kWarp; ++warp) value = fold(value, of_warp[first + warp]);
  __syncthreads();  // before a second call writes of_warp again
  return value;
}

static INLINE float sum_of_team(float value, int team) {
  return fold_team(value, team, [](float a, float b) { return a + b; });
}

static INLINE float largest_of_team(float value, int team) {
  return fold_team(value, team, [](float a, float b) { return fmaxf(a, b); });
}

template <int kCount>
struct alignas(kCount) Flags {
  unsigned char values[kCount];
};

template <int kCount>
struct Scores {
  float values[kCount];
};

template <class T, int kCount>
INLINE void softmax_packs(const SoftmaxArgs& a) {
  using Values = Scores<kCount>;
  const Part<kCount> me(a.rows);
  const T* x = static_cast<const T*>(a.input) + me.start;
  const unsigned char* mask = a.mask_of(me.row);
  bool open = false;
  const auto read = [&](Index c) {
    const bool is_seen = c < me.visible;
    const auto raw = is_seen ? Pack<T, kCount>::read(x + c) : Pack<T, kCount>{};
    Flags<kCount> flags{};
    if (mask && is_seen) flags = *reinterpret_cast<const Flags<kCount>*>(mask + c);
    const int seen = me.seen_from(c);
    Values scores;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const float score = flags.values[k] == 1 ? kMasked : raw[k] * a.rows.scale;
      scores.values[k] = k < seen ? score : minus_infinity();
      open |= k < seen && flags.values[k] != 1;
    }
    return scores;
  };
  Values held[kHeld<kCount>];
#pragma unroll
  for (int i = 0; i < kHeld<kCount>; ++i) held[i] = read(me.column(i));

  float peak = minus_infinity(), sum = 0;
  me.each(me.visible, held, read, [&](Index, Values& scores) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) peak = fmaxf(peak, scores.values[k]);
  });
  peak = largest_of_team(peak, a.rows.team);
  const bool any_open = !a.mask || largest_of_team(open, a.rows.team) > 0;

  // From here on `held` has the exponentials.
  const auto exponentiate = [&](Values& scores) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) scores.values[k] = expf(scores.values[k] - peak);
  };
  me.each(me.visible, held, read, [&](Index, Values& scores) {
    exponentiate(scores);
#pragma unroll
    for (int k = 0; k < kCount; ++k) sum += scores.values[k];
  });
  const float share = 1 / sum_of_team(sum, a.rows.team);

  T* y = static_cast<T*>(a.output) + me.start;
  const auto read_weights = [&](Index c) {
    Values scores = read(c);
    if (c < me.visible) exponentiate(scores);
    return scores;
  };
  me.each(me.length, held, read_weights, [&](Index c, Values& weights) {
    const int seen = any_open ? me.seen_from(c) : 0;
    Pack<T, kCount> result;
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      result.values[k] = narrow<T>(k < seen ? weights.values[k] * share : 0.0f);
    result.write(y + c);
  });
}

template <class T>
INLINE bool can_pack(const Rows& rows, const void* a, const void* b, const void* c) {
  const Index addresses =
      reinterpret_cast<Index>(a) | reinterpret_cast<Index>(b) | reinterpret_cast<Index>(c);
  return rows.length % kPacked<T> == 0 && addresses % 16 == 0;
}

template <class T>
INLINE void scaled_softmax(const SoftmaxArgs& a) {
  if (can_pack<T>(a.rows, a.input, a.output, a.mask)) softmax_packs<T, kPacked<T>>(a);
  else softmax_packs<T, 1>(a);
}

template <class T, int kCount>
INLINE void gradient_packs(const SoftmaxGradientArgs& a) {
  using Columns = Pack<T, kCount>;
  struct Values {
    Columns dy, y;
  };
  const Part<kCount> me(a.rows);
  const T* dy = static_cast<const T*>(a.grad) + me.start;
  const T* y = static_cast<const T*>(a.output) + me.start;
  const auto read = [&](Index c) {
    return c < me.visible ? Values{Columns::read(dy + c), Columns::read(y + c)} : Values{};
  };
  Values held[kHeld<kCount>];
#pragma unroll
  for (int i = 0; i < kHeld<kCount>; ++i) held[i] = read(me.column(i));

  float mean = 0;
  me.each(me.visible, held, read, [&](Index c, Values& v) {
    const int seen = me.seen_from(c);
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      if (k < seen) mean = multiply_add(v.dy[k], v.y[k], mean);
  });
  mean = sum_of_team(mean, a.rows.team);

  T* dx = static_cast<T*>(a.d_input) + me.start;
  me.each(me.length, held, read, [&](Index c, Values& v) {
    const int seen = me.seen_from(c);
    Columns result;
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      result.values[k] = narrow<T>(k < seen ? (v.dy[k] - mean) * v.y[k] * a.rows.scale : 0.0f);
    result.write(dx + c);
  });
}

template <class T>
INLINE void scaled_softmax_gradient(const SoftmaxGradientArgs& a) {
  if (can_pack<T>(a.rows, a.grad, a.output, a.d_input)) gradient_packs<T, kPacked<T>>(a);
  else gradient_packs<T, 1>(a);
}
