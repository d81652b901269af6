// Runs a rule of common/rule.h over lists of tensors, with one block for each chunk of a tensor.
//
// The table of tensors is the kernel's argument. So there is no copy to wait for, and a captured
// graph owns everything that it needs.
#pragma once

#include "common/rule.h"
#include "cuda/block.cuh"

constexpr Index kChunk = 16384;  // elements per block
// Elements per thread and access: 16 bytes of floats, or 8 of halves. Neighbouring threads take
// neighbouring packs, so each access of a warp fills whole 32-byte sectors, whatever the dtype.
constexpr int kPack = 4;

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
    uint4 bits = {};
    if (type == kFloat) {
      bits = static_cast<const uint4*>(data)[at >> 2];
    } else if (type != kAbsent) {
      uint2 halves;
      halves = static_cast<const uint2*>(data)[at >> 2];
      bits.x = halves.x, bits.y = halves.y;
    }
    *this = {{bits.x, bits.y, bits.z, bits.w}};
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
INLINE uint2 narrow_pack(const float (&x)[kPack]) {
  const auto pair = [&](int i) {
    return unsigned(narrow<T>(x[i]).bits) | unsigned(narrow<T>(x[i + 1]).bits) << 16;
  };
  return {pair(0), pair(2)};
}

INLINE void store_pack(Type type, void* data, Index at, const float (&x)[kPack]) {
  if (type == kFloat) {
    const uint4 floats = {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])};
    static_cast<uint4*>(data)[at >> 2] = floats;
  } else if (type != kAbsent) {
    const uint2 halves = type == kHalf ? narrow_pack<Half>(x) : narrow_pack<BFloat16>(x);
    static_cast<uint2*>(data)[at >> 2] = halves;
  }
}

// One thread's view of a row, and what it has gathered from it.
template <class Rule>
struct Worker {
  using T = Traits<Rule>;
  using Element = typename T::template ElementOf<float, unsigned>;

  // Pointers and types are read from the table at each use. In registers they make Adam spill.
  const Table<Rule>& table;
  const int row;
  bool aligned = true;
  unsigned bad = 0;
  typename T::Total total[2] = {};

  INLINE Worker(const Table<Rule>& table, int row) : table(table), row(row) {
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      aligned &= reinterpret_cast<unsigned long long>(data(s)) % 16 == 0;
  }

  INLINE void* data(int slot) const { return table.data[slot][row]; }
  INLINE Type type(int slot) const { return table.types[slot][row]; }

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
      if (T::kReads >> s & 1) e.slot[s] = load(type(s), data(s), at);
    evaluate(formula, e, at);
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kWrites >> s & 1) store(type(s), data(s), at, e.slot[s]);
  }

  // Takes kPacks packs, which lie `step` elements apart.
  template <int kPacks, class Formula>
  INLINE void packs(const Formula& formula, Index at, int step) {
    Pack raw[kPacks][T::kCount];
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
#pragma unroll
      for (int s = 0; s < T::kCount; ++s)
        if (T::kReads >> s & 1) raw[p][s].fetch(type(s), data(s), at + p * step);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) update(formula, raw[p], at + p * step);
  }

  template <class Formula>
  INLINE void update(const Formula& formula, const Pack (&raw)[T::kCount], Index at) {
    float x[T::kCount][kPack] = {};
#pragma unroll
    for (int s = 0; s < T::kCount; ++s)
      if (T::kReads >> s & 1) raw[s].convert(type(s), x[s]);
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
      if (T::kWrites >> s & 1) store_pack(type(s), data(s), at, x[s]);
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
  // A rule with few tensors takes several packs at once, to keep as many bytes in flight.
  constexpr int kPacks = Traits<Rule>::kCount == 1 ? 4 : Traits<Rule>::kCount <= 3 ? 2 : 1;
  const int step = blockDim.x * kPack;
  int at = threadIdx.x * kPack;
#pragma unroll 1
  for (; at + (kPacks - 1) * step < packed; at += kPacks * step)
    worker.template packs<kPacks>(formula, begin + at, step);
#pragma unroll 1
  for (; kPacks > 1 && at < packed; at += step) worker.template packs<1>(formula, begin + at, step);
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < count; i += blockDim.x) worker.one(formula, begin + i);

  if (Rule::kProbes && table.channels.overflow) {
    const bool bad = __any_sync(kAllLanes, worker.bad != 0);
    if (bad && threadIdx.x % kWarp == 0) atomicExch(table.channels.overflow, 1);
  }
  using Total = typename Traits<Rule>::Total;
  Total* const totals = static_cast<Total*>(table.channels.totals);
  Total* const partials = static_cast<Total*>(table.partials);
#pragma unroll
  for (int k = 0; k < Rule::kTotals; ++k) {
    const auto total = fold_terms<Rule>(worker.total[k]);
    if (threadIdx.x != 0) continue;
    if constexpr (Rule::Fold::kAtomic)
      atomicAdd(totals + Index(about.index) * Rule::kTotals + k, total);
    else
      partials[Index(blockIdx.x) * Rule::kTotals + k] = total;
  }
}

// Follows apply, with one block per row, for totals of floats. Atomics would save this launch, as
// they do for integers, but then a total would differ from run to run.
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
