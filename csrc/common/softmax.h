// Softmax along rows, of scaled and masked scores. Everything between load and store is fp32.
//
//   forward    y = softmax(mask == 1 ? -10000 : scale * x), or zeros if the whole row is masked
//   backward   dx = scale * y * (dy - sum(dy * y))
//
// A causal row ends at the diagonal. What lies beyond is never used, and is written as zeros.
#pragma once

#include "common/base.h"

constexpr float kMasked = -10000.0f;

INLINE float minus_infinity() { return bit_cast<float>(0xff800000u); }

// Contiguous matrices of `queries` rows each.
struct Rows {
  Index count, length, queries;
  int causal;
  float scale;
  int team;  // CUDA: how many threads share a row. A power of two, at most a block.

  // How many of a row's columns take part.
  INLINE Index visible(Index row) const { return causal ? row % queries + 1 : length; }
};

struct SoftmaxArgs {
  Rows rows;
  const void* input;
  void* output;
  const unsigned char* mask;  // [masks, queries, length], or null
  Index rows_per_mask;
  float* scratch;  // CPU: [bands, length, rounded up to 16]
  int bands;

  INLINE const unsigned char* mask_of(Index row) const {
    if (!mask) return nullptr;
    return mask + (row / rows_per_mask * rows.queries + row % rows.queries) * rows.length;
  }
};

struct SoftmaxGradientArgs {
  Rows rows;
  const void* grad;
  const void* output;
  void* d_input;
};
