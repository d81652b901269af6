// Loads and stores of 16 bytes.
#pragma once

#include "common/base.h"

// Written as an assignment, this store is split into four for some kernels before sm_100.
INLINE void write_16_bytes(void* to, uint4 words) {
#if defined(__CUDA_ARCH__)
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(words.x), "r"(words.y), "r"(words.z),
                 "r"(words.w)
               : "memory");
#else
  *static_cast<uint4*>(to) = words;
#endif
}

// kCount elements in one access: 16 bytes, or a single one.
template <class T, int kCount>
struct Pack {
  T values[kCount];

  static INLINE Pack read(const T* from) {
    if constexpr (kCount == 1) return {{*from}};
    else return bit_cast<Pack>(*reinterpret_cast<const uint4*>(from));
  }

  INLINE void write(T* to) const {
    if constexpr (kCount == 1) *to = values[0];
    else write_16_bytes(to, bit_cast<uint4>(*this));
  }

  INLINE Wide<T> operator[](int i) const { return widen(values[i]); }
};

template <class T>
constexpr int kPacked = 16 / sizeof(T);
