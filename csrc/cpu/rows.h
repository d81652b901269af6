// Moves rows between strided memory and arrays of vectors that hold one channel in each lane.
#pragma once

#include <utility>

#include "cpu/simd.h"

// Where the lanes of a row are in memory.
template <class T>
struct Row {
  T* data;
  Index lane_stride, stride;
  int lanes, length;
};

// One round of a transposition: trades the odd blocks of `a` for the even blocks of `b`.
template <int kBlock, class V, int... kLane>
INLINE void trade_blocks(V& a, V& b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#if defined(__clang__)
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif
  const V even = SHUFFLE((kLane & kBlock ? kCount + kLane - kBlock : kLane)...);
  b = SHUFFLE((kLane & kBlock ? kCount + kLane : kLane + kBlock)...);
  a = even;
#undef SHUFFLE
}

template <int kCount, int kBlock = kCount / 2, class V>
INLINE void transpose(V* square) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i)
    if (!(i & kBlock))
      trade_blocks<kBlock>(square[i], square[i + kBlock],
                           std::make_integer_sequence<int, kCount>{});
  if constexpr (kBlock > 1) transpose<kCount, kBlock / 2>(square);
}

// Fills to[0], to[step] and so on. Spare lanes are zero.
template <class T>
void read_row(const Row<T> row, Vector<T>* to, Index step) {
  constexpr int kCount = kLanes<T>;
  if (row.lane_stride == 1 && row.lanes == kCount) {
    for (int x = 0; x < row.length; ++x) to[x * step] = load(row.data + x * row.stride);
  } else if (row.stride == 1 && row.length >= kCount) {
    for (int next = 0; next < row.length; next += kCount) {
      const int x = smaller(next, row.length - kCount);  // the last square overlaps the one before
      Vector<T> square[kCount];
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i)
        square[i] = i < row.lanes ? load(row.data + i * row.lane_stride + x) : Vector<T>{};
      transpose<kCount>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) to[(x + i) * step] = square[i];
    }
  } else {
    // Collected first, because a vector load stalls on narrow stores that are still under way.
    constexpr int kRun = 32;
    for (int first = 0; first < row.length; first += kRun) {
      const int count = smaller(kRun, row.length - first);
      T raw[kRun][kCount];
      for (int x = 0; x < count; ++x) {
        const T* from = row.data + (first + x) * row.stride;
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i)
          raw[x][i] = i < row.lanes ? from[i * row.lane_stride] : T{};
      }
      for (int x = 0; x < count; ++x) to[(first + x) * step] = load(raw[x]);
    }
  }
}

template <class T>
void write_row(const Row<T> row, const Vector<T>* from) {
  constexpr int kCount = kLanes<T>;
  if (row.lane_stride == 1 && row.lanes == kCount) {
    for (int x = 0; x < row.length; ++x) store(row.data + x * row.stride, from[x]);
  } else if (row.stride == 1 && row.length >= kCount) {
    for (int next = 0; next < row.length; next += kCount) {
      const int x = smaller(next, row.length - kCount);
      Vector<T> square[kCount];
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) square[i] = from[x + i];
      transpose<kCount>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i)
        if (i < row.lanes) store(row.data + i * row.lane_stride + x, square[i]);
    }
  } else {
    for (int x = 0; x < row.length; ++x) {
      T raw[kCount];
      store(raw, from[x]);
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i)
        if (i < row.lanes) row.data[i * row.lane_stride + x * row.stride] = raw[i];
    }
  }
}
