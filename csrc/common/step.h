// From scaled gradients to half weights. All arithmetic is fp32.
#pragma once

#include "common/rule.h"

// out = grad * factor + old
struct Unscale : ListRule {
  Scalar factor;
  int invert;

  static constexpr const char* kSlots = "<<>";
  static constexpr bool kProbes = true;

  INLINE auto bind(Row) const {
    const float multiplier = invert ? 1.0f / factor.get() : factor.get();
    return [=](auto& e) {
      auto& [grad, old, out] = e.slot;
      e.probe = grad;
      out = grad * multiplier + old;
    };
  }
};

struct CheckFinite : ListRule {
  static constexpr const char* kSlots = "<";
  static constexpr bool kProbes = true;

  INLINE auto bind(Row) const {
    return [](auto& e) { e.probe = e.slot[0]; };
  }
};

struct Copy : ListRule {
  static constexpr const char* kSlots = "<>";

  INLINE auto bind(Row) const {
    return [](auto& e) { e.slot[1] = e.slot[0]; };
  }
};

// Each step of the mix can be undone, so a change to one element always changes the total.
template <class Bits>
INLINE Bits mix(Bits value, Bits position) {
  Bits x = value ^ position * 0x61c88647u;
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

struct Fingerprint : ListRule {
  static constexpr const char* kSlots = "<";
  static constexpr int kTotals = 1;
  using Fold = WrappingSum;

  INLINE auto bind(Row) const {
    return [](auto& e) { e.term[0] = mix(bits_of(e.slot[0]), e.position); };
  }
};

// weight = master, with the fingerprint of the result
struct Round : Fingerprint {
  static constexpr const char* kSlots = "><";

  INLINE auto bind(Row row) const {
    return [=](auto& e) {
      auto& [weight, master] = e.slot;
      weight = round_to(row.first_type, master);
      e.term[0] = mix(bits_of(weight), e.position);
    };
  }
};

// master = weight, wherever the master does not round to the weight
struct AdoptEdits : ListRule {
  const int* before;
  const int* now;

  static constexpr const char* kSlots = "<=";

  INLINE bool wants(Row row) const { return before[row.index] != now[row.index]; }

  INLINE auto bind(Row row) const {
    return [=](auto& e) {
      auto& [weight, master] = e.slot;
      master = round_to(row.first_type, master) != weight ? weight : master;
    };
  }
};

struct ScaleState {
  float scale;
  int unskipped;
  int bad_losses;
  int overflowed;
};

struct ScaleUpdate {
  ScaleState* state;
  const int* overflow;
  const float* loss;  // may be null
  float factor;
  float min_scale;
  float max_scale;
  int window;
  int tolerated;

  INLINE void run() const {
    ScaleState next = *state;
    next.overflowed = *overflow != 0;
    const bool bad_loss = next.overflowed && loss && bits_of(non_finite(*loss));
    next.bad_losses = bad_loss ? next.bad_losses + 1 : 0;
    if (next.overflowed) {
      next.unskipped = 0;
      if (next.bad_losses <= tolerated) next.scale = larger(next.scale / factor, min_scale);
    } else if (++next.unskipped >= window) {
      next.unskipped = 0;
      next.scale = smaller(next.scale * factor, max_scale);
    }
    *state = next;
  }
};
