// Half precision and E4M3, in steps that give the same bits on every CPU.
//
// All of it has internal linkage, or the linker could hand AVX2 code to the portable caller.
#pragma once

#include <array>
#include <cstdint>

namespace relume::exact {
namespace {

#if defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
using F = float __attribute__((vector_size(4 * kWidth)));
using I = int32_t __attribute__((vector_size(4 * kWidth)));

constexpr int32_t kSign = INT32_MIN, kExponent = 0x7F800000;
constexpr int32_t kLeastNormalHalf = (127 - 14) << 23;

inline I select(I mask, I yes, I no) { return (mask & yes) | (~mask & no); }
inline F greater(F a, F b) { return a > b ? a : b; }
inline F magnitude(F v) { return F(I(v) & ~kSign); }
inline I is_finite(F v) { return (I(v) & kExponent) != kExponent; }

// Two to the exponent that `v` has as a half.
inline F binade(F v) { return greater(F(I(v) & kExponent), F(I{} + kLeastNormalHalf)); }

inline F from_half(I half) {
  const I bits = half & 0x7FFF;
  const I normal = (bits << 13) + (112 << 23), special = (bits << 13) | kExponent;
  const I subnormal = I(__builtin_convertvector(bits, F) * 0x1p-24f);
  const I value = select(bits < 0x400, subnormal, select(bits < 0x7C00, normal, special));
  return F(value | ((half != bits) & kSign));
}

// `v` must already be a half's value.
inline I to_half(F v) {
  const I bits = I(magnitude(v)), small = bits < kLeastNormalHalf;
  const I subnormal = __builtin_convertvector(F(bits & small) * 0x1p24f, I);
  const I normal = select(is_finite(v), (bits >> 13) - (112 << 10), (bits >> 13) & 0x7FFF);
  return select(small, subnormal, normal) | ((I(v) < 0) & 0x8000);
}

// A factor of a product. Its exponent is biased so that the sum of two fits a byte, and is 0 for a
// zero, so that such a sum is too small to count.
struct Operand {
  static constexpr int kBias = 78;
  float value;
  uint32_t exponents;  // the same in each byte

  template <int kExponentBits, int kFractionBits>
  static constexpr Operand decode(unsigned code) {
    const int field = (code >> kFractionBits) % (1 << kExponentBits);
    const int significand = code % (1 << kFractionBits) + (field ? 1 << kFractionBits : 0);
    const int exponent = (field ? field : 1) - ((1 << (kExponentBits - 1)) - 1);
    const float size =
        float(significand) * __builtin_bit_cast(float, (127 + exponent - kFractionBits) << 23);
    return {code >> (kExponentBits + kFractionBits) ? -size : size,
            significand ? uint32_t(exponent + kBias) * 0x01010101u : 0};
  }
};

inline Operand operand(uint16_t half) { return Operand::decode<5, 10>(half); }

inline Operand operand(uint8_t e4m3) {
  static constexpr auto table = [] {
    std::array<Operand, 256> all{};
    for (unsigned code = 0; code < 256; ++code) all[code] = Operand::decode<4, 3>(code);
    return all;
  }();
  return table[e4m3];
}

}  // namespace
}  // namespace relume::exact
