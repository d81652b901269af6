// The macros in the lines that Python generates after a family's source.
#pragma once

#include "common/base.h"

// Without __grid_constant__, which needs sm_70, indexing the argument may copy all of it to each
// thread's stack.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

#if defined(__CUDACC__)
#define ENTRY(symbol, Args, threads, ...)                                                   \
  extern "C" __global__ void __launch_bounds__(threads) symbol(const IN_PLACE Args args) { \
    __VA_ARGS__(args);                                                                      \
  }
#else
#define ENTRY(symbol, Args, threads, ...)                                                       \
  extern "C" __attribute__((visibility("default"))) void symbol(const Args* args, int count) { \
    __VA_ARGS__(*args, count);                                                                  \
  }
#endif

namespace layout {

// What Python knows of a field's type: arrays by their element, and all pointers as one.
template <class T> struct Kind { using type = T; };
template <class T> struct Kind<T*> { using type = void*; };
template <class T, int N> struct Kind<T[N]> : Kind<T> {};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

}  // namespace layout

#if defined(__CUDACC_RTC__)
#define OFFSET_OF(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)
#else
#define OFFSET_OF(Struct, field) __builtin_offsetof(Struct, field)
#endif

#define ASSERT_FIELD(Struct, field, offset, size, Type)                                  \
  static_assert(OFFSET_OF(Struct, field) == offset && sizeof(Struct::field) == size &&   \
                    layout::kSame<layout::Kind<decltype(Struct::field)>::type, Type>,    \
                #Struct "::" #field " differs from its declaration in Python")
