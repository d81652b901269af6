// Runs a rule of common/rule.h over lists of tensors, in one parallel pass.
#pragma once

#include <vector>

#include "common/rule.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

template <class Rule>
struct Lists {
  Rule rule;
  Channels channels;
  const Index* sizes;  // [rows]
  const int* indices;  // [rows], or null for 0, 1, 2, ...
  void* const* data;   // [slots][rows]
  const Type* types;   // [slots][rows]
  int rows;
};

// The unit of work, in elements. It is fixed, so totals do not depend on the number of threads.
constexpr Index kChunk = 16384;
// How many elements ahead to prefetch. The hardware's own prefetching stops at each page.
constexpr Index kAhead = 384;

INLINE Floats round_to(Type type, Floats x) {
  if (type == kFloat) return x;
  if (type == kHalf) return widen_halves(narrow_to_halves(x));
  return widen_bfloat16s(narrow_to_bfloat16s(x));
}

INLINE Floats load(Type type, const void* data, Index at, int count) {
  if (type == kFloat) return load(static_cast<const float*>(data) + at, count);
  if (type == kHalf) return load(static_cast<const Half*>(data) + at, count);
  if (type == kAbsent) return splat(kAbsentValue);
  return load(static_cast<const BFloat16*>(data) + at, count);
}

INLINE void store(Type type, void* data, Index at, Floats x, int count) {
  if (type == kFloat) return store(static_cast<float*>(data) + at, x, count);
  if (type == kHalf) return store(static_cast<Half*>(data) + at, x, count);
  if (type == kBFloat16) store(static_cast<BFloat16*>(data) + at, x, count);
}

template <class Rule>
struct Chunk {
  int row;
  Index begin, end;
  bool overflowed;
  typename Traits<Rule>::Total total[2];
};

template <class Rule>
INLINE Row row_of(const Lists<Rule>& lists, int row) {
  return {lists.indices ? lists.indices[row] : row, lists.types[row]};
}

// The slots in the mask kKnown are known to have the type kType, and those in kHalves to be fp16.
template <unsigned kKnown, Type kType, unsigned kHalves = 0, class Rule>
__attribute__((flatten)) void apply_to_chunk(const Lists<Rule>& lists, Chunk<Rule>& chunk) {
  using T = Traits<Rule>;
  using Term = typename T::template Term<Floats, Words>;
  constexpr int kWidth = kLanes<float>;

  // Locals, so that the compiler knows that no store changes them.
  void* data[T::kCount];
  Type type[T::kCount];
  int bytes[T::kCount];
#pragma GCC unroll 8
  for (int s = 0; s < T::kCount; ++s) {
    data[s] = lists.data[Index(s) * lists.rows + chunk.row];
    type[s] = kKnown >> s & 1 ? kType : lists.types[Index(s) * lists.rows + chunk.row];
    if (kHalves >> s & 1) type[s] = kHalf;
    bytes[s] = type[s] == kFloat ? 4 : 2;
  }
  const auto formula = lists.rule.bind({row_of(lists, chunk.row).index, type[0]});
  const Words lanes = lane_numbers();
  Words position = lanes + unsigned(chunk.begin), bad{};
  Term total[2] = {};

  const auto step = [&](Index at, int count) {
    typename T::template ElementOf<Floats, Words> e{};
    e.position = position;
    position += unsigned(kWidth);
#pragma GCC unroll 8
    for (int s = 0; s < T::kCount; ++s)
      if (T::kReads >> s & 1) e.slot[s] = load(type[s], data[s], at, count);
    formula(e);
#pragma GCC unroll 8
    for (int s = 0; s < T::kCount; ++s)
      if (T::kWrites >> s & 1) store(type[s], data[s], at, e.slot[s], count);
    if (Rule::kProbes) bad |= bits_of(non_finite(e.probe));
    for (int k = 0; k < Rule::kTotals; ++k) {
      if (count < kWidth) e.term[k] = lanes < unsigned(count) ? e.term[k] : Term{};
      total[k] = Rule::Fold::fold(total[k], e.term[k]);
    }
  };
  const Index end = chunk.end;
  Index at = chunk.begin;
  for (; at + 2 * kWidth <= end; at += 2 * kWidth) {
#pragma GCC unroll 8
    for (int s = 0; s < T::kCount; ++s)
      if (type[s] != kAbsent) prefetch(data[s], (at + kAhead) * bytes[s]);
    step(at, kWidth);
    step(at + kWidth, kWidth);
  }
  for (; at < end; at += kWidth) step(at, int(smaller<Index>(kWidth, end - at)));

  for (int lane = 0; lane < kWidth; ++lane) {
    chunk.overflowed |= bad[lane] != 0;
    for (int k = 0; k < Rule::kTotals; ++k)
      chunk.total[k] = Rule::Fold::template fold<typename T::Total>(chunk.total[k], total[k][lane]);
  }
}

// The usual types get a loop without their branches. One per mix would take too long to build.
template <class Rule>
void dispatch(const Lists<Rule>& lists, Chunk<Rule>& chunk) {
  using T = Traits<Rule>;
  const Type* types = lists.types + chunk.row;
  if constexpr (T::kCount <= 3) {
    if (*types == kHalf) return apply_to_chunk<1, kHalf>(lists, chunk);
    if (*types == kFloat) return apply_to_chunk<1, kFloat>(lists, chunk);
    return apply_to_chunk<1, kBFloat16>(lists, chunk);
  } else {
    for (int s = 1; s < T::kCount; ++s)
      if (T::kReads >> s & 1 && types[Index(s) * lists.rows] != kFloat)
        return apply_to_chunk<0, kAbsent>(lists, chunk);
    if (*types == kHalf) return apply_to_chunk<T::kReads, kFloat, 1>(lists, chunk);
    if (*types == kFloat) return apply_to_chunk<T::kReads, kFloat>(lists, chunk);
    return apply_to_chunk<0, kAbsent>(lists, chunk);
  }
}

// Folds in halves, so that the rounding error grows with the logarithm of the size.
template <class Rule>
auto fold_chunks(const Chunk<Rule>* chunks, Index count, int k) -> typename Traits<Rule>::Total {
  if (count == 1) return chunks->total[k];
  const Index half = count / 2;
  const auto left = fold_chunks(chunks, half, k);
  return Rule::Fold::fold(left, fold_chunks(chunks + half, count - half, k));
}

template <class Rule>
void apply(const Lists<Rule>& lists, int threads) {
  if (lists.channels.skipped()) return;
  std::vector<Chunk<Rule>> chunks;
  Index elements = 0;
  for (int row = 0; row < lists.rows; ++row) {
    if (!lists.rule.wants(row_of(lists, row))) continue;
    const Index size = lists.sizes[row];
    for (Index begin = 0; begin < size; begin += kChunk)
      chunks.push_back({row, begin, smaller(begin + kChunk, size), false, {}});
    elements += size;
  }
  const Index count = chunks.size();
  parallel_for(elements > 2 * kChunk ? threads : 1, count,
               [&](Index i) { dispatch(lists, chunks[i]); });

  auto* totals = static_cast<typename Traits<Rule>::Total*>(lists.channels.totals);
  for (const Chunk<Rule>& chunk : chunks) {
    if (chunk.overflowed && lists.channels.overflow) *lists.channels.overflow = 1;
    for (int k = 0; k < Rule::kTotals && chunk.begin == 0; ++k)
      totals[Index(row_of(lists, chunk.row).index) * Rule::kTotals + k] =
          fold_chunks(&chunk, divide_up(lists.sizes[chunk.row], kChunk), k);
  }
}
