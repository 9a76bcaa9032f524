// Element-wise functions on vectors: roundings, the activation and the attention weights.
#pragma once

#include "simd.h"

namespace relume {
namespace {

// The renderer's fixed numbers, as in relume/models/renderer/layout.py.
constexpr float kKappa = 229.f / 512, kLeastSquaredLength = 65 * 0x1p-20f;

// Rounds to kBits fraction bits, ties to even. Below `least_normal` the step stays constant.
template <int kBits>
INLINE F round_fraction(F v, float least_normal) {
  // Adding a number this much larger pushes the unwanted bits out of an FP32 sum.
  constexpr float kPush = 1.5f * (1 << (23 - kBits));
  const F power = max(F(I(v) & 0x7F800000), splat(least_normal));
  return (v + power * kPush) - power * kPush;
}

INLINE F round_half(F v) { return round_fraction<10>(v, 0x1p-14f); }

// The rounding to E4M3 of fp8 precision. kBounded says that v cannot reach 448.
template <bool kFp8, bool kBounded = false>
INLINE F r8(F v) {
  if constexpr (!kFp8) return v;
  return round_fraction<3>(kBounded ? v : limit(v, 448.f), 0x1p-6f);
}

INLINE F cubic(F v) {
  const F t = limit(v, 4.f);
  return v * (t * (kKappa - kKappa / 8 * abs(t)) + 2 * kKappa);
}

// The activation, rounded. It is never far below zero, so one side needs no limit.
template <bool kFp8>
INLINE F activate(F v) {
  return kFp8 ? r8<true, true>(min(cubic(v), splat(448.f))) : cubic(v);
}

// 2^y for moderate y: to 1e-7 if kPrecise, and else to 1e-4, which will do where it becomes BF16.
template <bool kPrecise>
INLINE F exp2(F y) {
#if defined(__AVX512F__)
  const F f = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  const F whole = (y - 0.5f) + 0x1.8p23f;
  const F f = y - (whole - 0x1.8p23f);
#endif
  F p;
  if constexpr (!kPrecise) {
    p = ((0.07802452f * f + 0.22606716f) * f + 0.69583356f) * f + 0.99992522f;
  } else {
    p = ((1.8775767e-3f * f + 8.9893397e-3f) * f + 5.5826318e-2f) * f + 0.24015361f;
    p = (p * f + 0.69315308f) * f + 0.99999994f;
  }
#if defined(__AVX512F__)
  return _mm512_scalef_ps(p, y);
#else
  return F(U(p) + (U(whole) << 23));
#endif
}

// For positive, normal u.
INLINE F ln(F u) {
  const I exponent = (I(u) - 0x3F3504F3) >> 23;  // leaves a fraction within a factor of √2 of 1
  const F fraction = F(U(u) - (U(exponent) << 23));
  const F s = (fraction - 1.f) / (fraction + 1.f), s2 = s * s;
  const F series = (((2.f / 9 * s2 + 2.f / 7) * s2 + 2.f / 5) * s2 + 2.f / 3) * s2 + 2.f;
  return s * series + __builtin_convertvector(exponent, F) * 0.69314718f;
}

// 2^(clamp(alpha * score + beta, low, high) / steps - 15)
INLINE F clamped_exp(F score, float alpha, float beta, float low, float high, float steps) {
  const F y = score * (alpha / steps) + (beta / steps - 15);
  return exp2<kPack == 1>(min(max(y, splat(low / steps - 15)), splat(high / steps - 15)));
}

INLINE F window_exp(F score) { return clamped_exp(score, 46, 308, 32, 583, 32); }
INLINE F global_exp(F score) { return clamped_exp(score, 91.6875f, 726, 450, 1001, 64); }

}  // namespace
}  // namespace relume
