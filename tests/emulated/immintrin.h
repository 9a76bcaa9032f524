// The AVX-512 intrinsics that the kernels use, in plain C++ after Intel's descriptions. With this
// in place of the compiler's header, the AVX-512 source runs on any x86 CPU with AVX2. See
// tests/checks/emulate.
#pragma once

#include <cstdint>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256i = int32_t __attribute__((vector_size(32)));
using __m256bh = uint16_t __attribute__((vector_size(32)));

constexpr int _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8;

#define EACH(result, count, value)                  \
  result out;                                       \
  for (int i = 0; i < count; ++i) out[i] = (value); \
  return out;
#define INTRINSIC [[gnu::noinline]] static inline

static inline uint16_t to_bf16(float v) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, v);
  return v != v ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INTRINSIC __m512 _mm512_min_ps(__m512 a, __m512 b){
    EACH(__m512, 16, a[i] < b[i] ? a[i] : b[i])} INTRINSIC __m512
    _mm512_max_ps(__m512 a, __m512 b){EACH(__m512, 16, a[i] > b[i] ? a[i] : b[i])} INTRINSIC __m512
    _mm512_sqrt_ps(__m512 a){EACH(__m512, 16, __builtin_sqrtf(a[i]))}

// Mode 2 only: the smaller magnitude, with the sign of a.
INTRINSIC __m512 _mm512_range_ps(__m512 a, __m512 b, int mode) {
  if (mode != 2) __builtin_trap();
  EACH(__m512, 16, __builtin_fabsf(a[i]) < b[i] ? a[i] : __builtin_copysignf(b[i], a[i]))
}

INTRINSIC __m512 _mm512_reduce_ps(__m512 a, int mode) {
  if (mode != (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)) __builtin_trap();
  EACH(__m512, 16, a[i] - __builtin_floorf(a[i]))
}

INTRINSIC __m512 _mm512_scalef_ps(__m512 a, __m512 b){
    EACH(__m512, 16, a[i] * __builtin_exp2f(__builtin_floorf(b[i])))}

INTRINSIC __m512 _mm512_permutexvar_ps(__m512i at, __m512 a){EACH(__m512, 16, a[at[i] & 15])}

INTRINSIC __m512bh _mm512_permutexvar_epi16(__m512i at, __m512i a){
    EACH(__m512bh, 32, __m512bh(a)[__m512bh(at)[i] & 31])}

INTRINSIC __m512bh _mm512_permutex2var_epi16(__m512i a, __m512i at, __m512i b){
    EACH(__m512bh, 32, __m512bh(__m512bh(at)[i] & 32 ? b : a)[__m512bh(at)[i] & 31])}

INTRINSIC __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low){
    EACH(__m512bh, 32, to_bf16(i < 16 ? low[i] : high[i - 16]))}

INTRINSIC __m256bh _mm512_cvtneps_pbh(__m512 a){EACH(__m256bh, 16, to_bf16(a[i]))}

INTRINSIC __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using Bits = uint32_t __attribute__((vector_size(64)));
  sum += __m512(Bits(a) & 0xFFFF0000u) * __m512(Bits(b) & 0xFFFF0000u);
  return sum + __m512(Bits(a) << 16) * __m512(Bits(b) << 16);
}

INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 64; ++i) {
    sum[i / 4] += uint8_t(a[i / 4] >> i % 4 * 8) * int8_t(b[i / 4] >> i % 4 * 8);
  }
  return sum;
}

INTRINSIC uint16_t _mm512_movepi32_mask(__m512i a) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] < 0) << i;
  return mask;
}

static inline void _mm256_storeu_si256(__m256i* to, __m256i v) { __builtin_memcpy(to, &v, 32); }
