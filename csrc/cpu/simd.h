// Vectors as wide as the host's registers, and loads and stores that convert from and to 16 bits.
//
// They are the compilers' vector types, so operators, mixed scalars, v[lane] and ?: all work.
// Only what compilers do badly uses intrinsics. No access needs alignment.
#pragma once

#include "common/base.h"

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = unsigned __attribute__((vector_size(kVectorBytes)));
using Shorts = unsigned short __attribute__((vector_size(kVectorBytes / 2)));

// The vector that a stored type is loaded into, and how many elements that takes.
template <class T> struct VectorOf { using type = Floats; };
template <> struct VectorOf<double> { using type = Doubles; };
template <class T> using Vector = typename VectorOf<T>::type;
template <class T> constexpr int kLanes = kVectorBytes / sizeof(Wide<T>);

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Doubles splat(double x) { return x - Doubles{}; }
INLINE Words bits_of(Floats x) { return bit_cast<Words>(x); }

INLINE Words lane_numbers() {
  Words numbers{};
  for (int lane = 0; lane < kLanes<float>; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes<float>; ++lane) x[lane] = sqrtf(x[lane]);
  return x;
#endif
}

// Fused where the CPU can do that quickly.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

template <class V>
INLINE auto sum_of_lanes(V x) {
  auto sum = x[0];
  for (unsigned lane = 1; lane < sizeof x / sizeof sum; ++lane) sum += x[lane];
  return sum;
}

INLINE Floats widen_halves(Shorts x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(bit_cast<__m256i>(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(x));
#else
  return half_to_float<Floats>(__builtin_convertvector(x, Words));
#endif
}

INLINE Shorts narrow_to_halves(Floats x) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Shorts>(vcvt_f16_f32(x));
#else
  return __builtin_convertvector(float_to_half<Words>(x), Shorts);
#endif
}

INLINE Floats widen_bfloat16s(Shorts x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return bit_cast<Floats>(bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x))) << 16);
#else
  return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
#endif
}

INLINE Shorts narrow_to_bfloat16s(Floats x) {
  return __builtin_convertvector(float_to_bfloat16<Words>(x), Shorts);
}

// Only a hint, so the address may lie past the end.
INLINE void prefetch(const void* base, Index offset) {
  __builtin_prefetch(bit_cast<const void*>(bit_cast<__UINTPTR_TYPE__>(base) + offset));
}

// The first `count` elements at an address, as they are stored. The other lanes are zero.
template <class Raw, class T>
INLINE Raw read_lanes(const T* from, int count) {
  Raw raw{};
  __builtin_memcpy(&raw, from, count * sizeof(T));
  return raw;
}

template <class Raw, class T>
INLINE void write_lanes(T* to, Raw raw, int count) {
  __builtin_memcpy(static_cast<void*>(to), &raw, count * sizeof(T));
}

template <class T>
INLINE Vector<T> load(const T* from, int count = kLanes<T>) {
  return read_lanes<Vector<T>>(from, count);
}

INLINE Floats load(const Half* from, int count = kLanes<Half>) {
  return widen_halves(read_lanes<Shorts>(from, count));
}

INLINE Floats load(const BFloat16* from, int count = kLanes<BFloat16>) {
  return widen_bfloat16s(read_lanes<Shorts>(from, count));
}

template <class T>
INLINE void store(T* to, Vector<T> x, int count = kLanes<T>) {
  write_lanes(to, x, count);
}

INLINE void store(Half* to, Floats x, int count = kLanes<Half>) {
  write_lanes(to, narrow_to_halves(x), count);
}

INLINE void store(BFloat16* to, Floats x, int count = kLanes<BFloat16>) {
  write_lanes(to, narrow_to_bfloat16s(x), count);
}
