// Running statistics that survive a batch which overflowed.
#pragma once

#include "common/rule.h"

// value = backup = value if it is finite, else backup
struct KeepFinite : ListRule {
  static constexpr const char* kSlots = "==";

  INLINE auto bind(Row) const {
    return [](auto& e) {
      auto& [value, backup] = e.slot;
      value = backup = bits_of(non_finite(value)) != 0 ? backup : value;
    };
  }
};
