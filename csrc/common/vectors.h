// Norms and linear combinations of lists of tensors. All arithmetic is fp32.
#pragma once

#include "common/rule.h"

// sum((x * factor)^2)
struct SumSquares : ListRule {
  Scalar factor;

  static constexpr const char* kSlots = "<";
  static constexpr int kTotals = 1;

  INLINE auto bind(Row) const {
    const float multiplier = factor.get();
    return [=](auto& e) {
      const auto x = e.slot[0] * multiplier;
      e.term[0] = x * x;
    };
  }
};

// max(|x|)
struct MaxNorm : ListRule {
  static constexpr const char* kSlots = "<";
  static constexpr int kTotals = 1;
  using Fold = Max;

  INLINE auto bind(Row) const {
    return [](auto& e) { e.term[0] = absolute(e.slot[0]); };
  }
};

// out = a * x + b * y
struct Axpby : ListRule {
  Scalar a, b;
  int check_x, check_y;

  static constexpr const char* kSlots = "<<>";
  static constexpr bool kProbes = true;

  INLINE auto bind(Row) const {
    const float x_factor = a.get(), y_factor = b.get();
    return [=, *this](auto& e) {
      auto& [x, y, out] = e.slot;
      if (check_x) e.probe += non_finite(x);
      if (check_y) e.probe += non_finite(y);
      out = x_factor * x + y_factor * y;
    };
  }
};

// LARC: g = (g + decay * p) * min(trust * |p| / (|g| + decay * |p| + eps) / lr, 1)
// Without clip there is no lr and no minimum. A row in which either norm is zero is left alone.
struct TrustRatio : ListRule {
  const float* norms;  // |p| and |g| of each row
  Scalar lr;
  float trust, decay, eps;
  int clip;

  static constexpr const char* kSlots = "=<";

  INLINE bool wants(Row row) const {
    return norms[2 * Index(row.index)] != 0.0f && norms[2 * Index(row.index) + 1] != 0.0f;
  }

  INLINE auto bind(Row row) const {
    const float* pair = norms + 2 * Index(row.index);
    float rate = trust * pair[0] / (pair[1] + pair[0] * decay + eps);
    if (clip) rate = smaller(1.0f, rate / lr.get());
    return [=, *this](auto& e) {
      auto& [grad, param] = e.slot;
      grad = (grad + decay * param) * rate;
    };
  }
};
