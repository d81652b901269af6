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
