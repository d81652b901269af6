// An elementwise rule over lists of tensors, written once for cpu/lists.h and cuda/lists.cuh.
//
// A row is one tensor from each list, all of one size. A rule is a struct of its arguments that
// derives from ListRule and has:
//
//   kSlots     a character per list: '<' is read, '>' is written, '=' is both
//   bind(row)  does what is needed once per tensor, and returns a function of one Element
//
// That function sees fp32, whatever is stored: a float on CUDA, a vector of them on the CPU.
#pragma once

#include "common/base.h"

// Storage types are data, not template arguments. The branches are the same for a whole tensor and
// cost nothing beside the memory traffic, and one small kernel serves every mix of dtypes.
enum Type : unsigned char { kAbsent, kHalf, kBFloat16, kFloat };

// What an absent tensor reads as. Adding -0 changes no bit of any value, not even of -0.
constexpr float kAbsentValue = -0.0f;

struct Row {
  int index;  // in the caller's lists
  Type first_type;
};

template <class V, class Bits, class Term, int N>
struct Element {
  V slot[N];
  Bits position;  // in the tensor's memory, modulo 2^32
  V probe;        // with kProbes, sets the overflow flag unless it is finite
  Term term[2];   // the first kTotals of these are folded over the tensor
};

struct Sum {
  static constexpr bool kAtomic = false;  // whether blocks may add their terms in any order
  template <class V, class Bits> using Term = V;
  template <class T> static INLINE T fold(T a, T b) { return a + b; }
};

// For terms that are not negative.
struct Max : Sum {
  template <class T> static INLINE T fold(T a, T b) { return larger(a, b); }
};

struct WrappingSum : Sum {
  static constexpr bool kAtomic = true;
  template <class V, class Bits> using Term = Bits;
};

struct ListRule {
  static constexpr bool kProbes = false;
  static constexpr int kTotals = 0;
  using Fold = Sum;

  INLINE bool wants(Row) const { return true; }
};

// The flags and results that any call may have. Each may be null.
struct Channels {
  const int* skip;
  int* overflow;
  void* totals;  // [rows][kTotals]

  INLINE bool skipped() const { return skip && *skip; }
};

constexpr int count_slots(const char* marks) { return *marks ? 1 + count_slots(marks + 1) : 0; }

constexpr unsigned slots_other_than(char mark, const char* marks) {
  return *marks ? (*marks != mark) | slots_other_than(mark, marks + 1) << 1 : 0;
}

template <class Rule>
struct Traits {
  static constexpr int kCount = count_slots(Rule::kSlots);
  static constexpr unsigned kReads = slots_other_than('>', Rule::kSlots);
  static constexpr unsigned kWrites = slots_other_than('<', Rule::kSlots);

  template <class V, class Bits> using Term = typename Rule::Fold::template Term<V, Bits>;
  template <class V, class Bits> using ElementOf = Element<V, Bits, Term<V, Bits>, kCount>;
  using Total = Term<float, unsigned>;
};

INLINE float round_to(Type type, float x) {
  if (type == kFloat) return x;
  return type == kHalf ? widen(narrow<Half>(x)) : widen(narrow<BFloat16>(x));
}
