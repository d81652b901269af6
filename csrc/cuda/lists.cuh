// Runs a rule of common/rule.h over lists of tensors, with one block for each chunk of a tensor.
//
// The table of tensors is the kernel's argument. So there is no copy to wait for, and a captured
// graph owns everything that it needs.
#pragma once

#include "common/rule.h"
#include "cuda/block.cuh"

constexpr Index kChunk = 16384;  // elements per block
constexpr int kPack = 8;         // elements per thread and access: 16 bytes of halves

template <class Rule>
struct Table {
  static constexpr int kSlots = Traits<Rule>::kCount;
  static constexpr int kRows = 3840 / (9 * kSlots + 16);

  Rule rule;
  Channels channels;
  void* partials;  // [blocks][kTotals]
  Index sizes[kRows];
  void* data[kSlots][kRows];
  int first_block[kRows];
  int indices[kRows];
  int rows;
  Type types[kSlots][kRows];

  INLINE int row_of_block(int block) const {
    int low = 0, high = rows;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_block[middle] <= block) low = middle; else high = middle;
    }
    return low;
  }
};

INLINE float load(Type type, const void* data, Index at) {
  if (type == kFloat) return static_cast<const float*>(data)[at];
  if (type == kHalf) return widen(static_cast<const Half*>(data)[at]);
  return type == kAbsent ? kAbsentValue : widen(static_cast<const BFloat16*>(data)[at]);
}

INLINE void store(Type type, void* data, Index at, float x) {
  if (type == kFloat) static_cast<float*>(data)[at] = x;
  if (type == kHalf) static_cast<Half*>(data)[at] = narrow<Half>(x);
  if (type == kBFloat16) static_cast<BFloat16*>(data)[at] = narrow<BFloat16>(x);
}

// kPack elements of one tensor. Fetching is apart from converting, so that a thread has the loads
// of all its tensors in flight before it waits for the first.
struct Pack {
  unsigned word[kPack];

  INLINE void fetch(Type type, const void* data, Index at) {
    uint4 low = {}, high = {};
    const uint4* from = static_cast<const uint4*>(data);
    if (type != kAbsent) low = from[type == kFloat ? at >> 2 : at >> 3];
    if (type == kFloat) high = from[(at >> 2) + 1];
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  template <class T>
  INLINE void unpack(float (&x)[kPack]) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      x[i] = widen(T{static_cast<unsigned short>(word[i / 2] >> i % 2 * 16)});
  }

  INLINE void convert(Type type, float (&x)[kPack]) const {
    if (type == kHalf) return unpack<Half>(x);
    if (type == kBFloat16) return unpack<BFloat16>(x);
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = type == kFloat ? bit_cast<float>(word[i]) : kAbsentValue;
  }
};

template <class T>
INLINE uint4 narrow_pack(const float (&x)[kPack]) {
  const auto pair = [&](int i) {
    return unsigned(narrow<T>(x[i]).bits) | unsigned(narrow<T>(x[i + 1]).bits) << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

INLINE void store_pack(Type type, void* data, Index at, const float (&x)[kPack]) {
  uint4* to = static_cast<uint4*>(data);
  if (type == kFloat) {
    to[at >> 2] = uint4{bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])};
    to[(at >> 2) + 1] = uint4{bits_of(x[4]), bits_of(x[5]), bits_of(x[6]), bits_of(x[7])};
  } else if (type != kAbsent) {
    to[at >> 3] = type == kHalf ? narrow_pack<Half>(x) : narrow_pack<BFloat16>(x);
  }
}

// One thread's view of a row, and what it has gathered from it.
template <class Rule>
struct Worker {
  using T = Traits<Rule>;
  using Element = typename T::template ElementOf<float, unsigned>;

  void* data[T::kCount];
  Type type[T::kCount];
  bool aligned = true;
  unsigned bad = 0;
  typename T::Total total[2] = {};

  INLINE Worker(const Table<Rule>& table, int row) {
#pragma unroll
    for (int s = 0; s < T::kCount; ++s) {
      data[s] = table.data[s][row];
      type[s] = table.types[s][row];
      aligned &= reinterpret_cast<unsigned long long>(data[s]) % 16 == 0;
    }
  }

  template <class Formula>
  INLINE void evaluate(const Formula& formula, Element& e, Index at) {
    e.position = unsigned(at);
    formula(e);
    if (Rule::kProbes) bad |= bits_of(non_finite(e.probe));
#pragma unroll
    for (int k = 0; k < Rule::kTotals; ++k) total[k] = Rule::Fold::fold(total[k], e.term[k]);
  }

  template <class Formula>
  INLINE void one(const Formula& formula, Index at) {
    Element e = {};
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kReads >> s & 1) e.slot[s] = load(type[s], data[s], at);
    evaluate(formula, e, at);
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kWrites >> s & 1) store(type[s], data[s], at, e.slot[s]);
  }

  template <class Formula>
  INLINE void pack(const Formula& formula, Index at) {
    Pack raw[T::kCount];
    float x[T::kCount][kPack] = {};
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kReads >> s & 1) raw[s].fetch(type[s], data[s], at);
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kReads >> s & 1) raw[s].convert(type[s], x[s]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      Element e = {};
#pragma unroll
      for (int s = 0; s < T::kCount; ++s) e.slot[s] = x[s][i];
      evaluate(formula, e, at + i);
#pragma unroll
      for (int s = 0; s < T::kCount; ++s) x[s][i] = e.slot[s];
    }
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kWrites >> s & 1) store_pack(type[s], data[s], at, x[s]);
  }
};

template <class Rule>
INLINE auto fold_terms(typename Traits<Rule>::Total value) {
  return fold_block(value, [](auto a, auto b) { return Rule::Fold::fold(a, b); });
}

template <class Rule>
INLINE void apply(const Table<Rule>& table) {
  const int row = table.row_of_block(blockIdx.x);
  const Row about = {table.indices[row], table.types[0][row]};
  if (table.channels.skipped() || !table.rule.wants(about)) return;

  Worker<Rule> worker(table, row);
  const auto formula = table.rule.bind(about);
  const Index begin = Index(blockIdx.x - table.first_block[row]) * kChunk;
  const int count = int(smaller(table.sizes[row] - begin, Index(kChunk)));
  const int packed = worker.aligned ? count / kPack * kPack : 0;
#pragma unroll 1
  for (int i = threadIdx.x * kPack; i < packed; i += blockDim.x * kPack)
    worker.pack(formula, begin + i);
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < count; i += blockDim.x) worker.one(formula, begin + i);

  if (Rule::kProbes && table.channels.overflow) {
    const bool bad = __any_sync(kAllLanes, worker.bad != 0);
    if (bad && threadIdx.x % kWarp == 0) atomicExch(table.channels.overflow, 1);
  }
  auto* partials = static_cast<typename Traits<Rule>::Total*>(table.partials);
#pragma unroll
  for (int k = 0; k < Rule::kTotals; ++k) {
    const auto total = fold_terms<Rule>(worker.total[k]);
    if (threadIdx.x == 0) partials[Index(blockIdx.x) * Rule::kTotals + k] = total;
  }
}

// After apply, with one block per row. Float atomics would save this launch, but then a total
// would differ from run to run.
template <class Rule>
INLINE void finish(const Table<Rule>& table) {
  using Total = typename Traits<Rule>::Total;
  const int row = blockIdx.x;
  const Row about = {table.indices[row], table.types[0][row]};
  if (table.channels.skipped() || !table.rule.wants(about)) return;

  const Total* partials = static_cast<const Total*>(table.partials);
  const Index first = table.first_block[row], end = first + divide_up(table.sizes[row], kChunk);
#pragma unroll
  for (int k = 0; k < Rule::kTotals; ++k) {
    Total total = {};
    for (Index block = first + threadIdx.x; block < end; block += blockDim.x)
      total = Rule::Fold::fold(total, partials[block * Rule::kTotals + k]);
    total = fold_terms<Rule>(total);
    if (threadIdx.x == 0)
      static_cast<Total*>(table.channels.totals)[Index(about.index) * Rule::kTotals + k] = total;
  }
}
