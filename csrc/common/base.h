// The number types and the scalar maths that CPU and CUDA kernels share.
//
// CUDA sources include no header of the toolkit or of the standard library: NVRTC has none of the
// second kind, and finding the first kind differs between installs.
#pragma once

#if defined(__CUDACC__)
#define INLINE __device__ __forceinline__
#else
#include <math.h>
#if defined(__F16C__)
#include <immintrin.h>
#endif
#define INLINE inline __attribute__((always_inline))
#endif

using Index = long long;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// The type that arithmetic on a stored type is done in.
template <class T> struct Widened { using type = float; };
template <> struct Widened<double> { using type = double; };
template <class T> using Wide = typename Widened<T>::type;

// A float that the host knows, or that only the device does.
struct Scalar {
  const float* device;
  float host;

  INLINE float get() const { return device ? *device : host; }
};

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To to;
#if defined(__CUDA_ARCH__)
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

// Conversions without hardware support. F holds floats and U as many unsigned integers, one or a
// vector of them, so there are no branches. All round to nearest, ties to even.
template <class F, class U>
INLINE F half_to_float(U half) {
  const U shifted = (half & 0x7fffu) << 13;
  const U subnormal = bit_cast<U>(bit_cast<F>(shifted + (113u << 23)) - 6.103515625e-5f);
  const U finite = shifted < (1u << 23) ? subnormal : shifted + (112u << 23);
  const U magnitude = shifted >= (31u << 23) ? shifted | 0x7f800000u : finite;
  return bit_cast<F>(magnitude | (half & 0x8000u) << 16);
}

template <class U, class F>
INLINE U float_to_half(F value) {
  const U bits = bit_cast<U>(value), magnitude = bits & 0x7fffffffu;
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - 0x3f000000u;
  const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const U finite = magnitude < 0x38800000u ? subnormal : normal;
  const U beyond = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  return (magnitude >= 0x47800000u ? beyond : finite) | (bits >> 16 & 0x8000u);
}

template <class U, class F>
INLINE U float_to_bfloat16(F value) {
  const U bits = bit_cast<U>(value);
  return value != value ? U{} + 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE float widen(BFloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }

INLINE float widen(Half x) {
#if defined(__CUDA_ARCH__)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#elif defined(__F16C__)
  return _cvtsh_ss(x.bits);
#else
  return half_to_float<float>(unsigned(x.bits));
#endif
}

template <class T>
INLINE T narrow(Wide<T> x) {
  return x;
}

template <>
INLINE BFloat16 narrow<BFloat16>(float x) {
  return {static_cast<unsigned short>(float_to_bfloat16<unsigned>(x))};
}

template <>
INLINE Half narrow<Half>(float x) {
  Half half;
#if defined(__CUDA_ARCH__)
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#elif defined(__F16C__)
  half.bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  half.bits = static_cast<unsigned short>(float_to_half<unsigned>(x));
#endif
  return half;
}

// Both compilers are told never to fuse a * b + c, so that every backend rounds alike. Ask for it.
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

INLINE float square_root(float x) { return sqrtf(x); }
INLINE unsigned bits_of(float x) { return bit_cast<unsigned>(x); }

// The rest takes scalars and the CPU's vectors alike.

template <class V>
INLINE V absolute(V x) {
  return x < V{} ? -x : x;
}

template <class V>
INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// NaN if either is, as in torch.maximum.
template <class V>
INLINE V larger(V a, V b) {
  return a != a ? a : (a > b ? a : b);
}

// Zero for a finite value, and some set bits for any other.
template <class V>
INLINE V non_finite(V x) {
  return x - x;
}

constexpr Index divide_up(Index n, Index divisor) { return (n + divisor - 1) / divisor; }
