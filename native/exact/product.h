// A matrix product summed as NVIDIA's tensor cores sum it.
//
// The terms go in consecutive groups. A group's terms and the accumulator are aligned to the
// greatest exponent among them, cut to whole numbers, added exactly, and rounded to a half.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <vector>

#include "formats.h"

namespace relume::exact {

template <class Code_, int kGroup_, int kFraction_, int kLeastExponent_>
struct Rule {
  using Code = Code_;  // of an operand: E4M3 in a byte, or a half's bits
  static constexpr int kGroup = kGroup_, kFraction = kFraction_, kLeastExponent = kLeastExponent_;
};

using AdaE4m3 = Rule<uint8_t, 16, 13, -21>;
using AdaHalf = Rule<uint16_t, 8, 24, -21>;
using BlackwellE4m3 = Rule<uint8_t, 32, 25, -14>;
using BlackwellHalf = Rule<uint16_t, 16, 25, -14>;

constexpr size_t kColumns = 16, kVectors = kColumns / 4;  // of the result, made at once
using Bytes = uint8_t __attribute__((vector_size(kColumns)));
using Doubles = double __attribute__((vector_size(32)));

struct PanelRow {
  F values[kVectors];
  Bytes exponents;
};

// Two to the greatest exponent among each column's products.
template <class R>
inline void greatest_products(const Operand* a, const PanelRow* b, F* powers) {
  Bytes top = Bytes{} + uint8_t(R::kLeastExponent + 2 * Operand::kBias);
  for (int k = 0; k < R::kGroup; ++k) {
    const Bytes sum = Bytes(I{} + int32_t(a[k].exponents)) + b[k].exponents;
    top = sum > top ? sum : top;
  }
  int32_t bits[kColumns];
  for (size_t n = 0; n < kColumns; ++n) bits[n] = (top[n] - 2 * Operand::kBias + 127) << 23;
  std::memcpy(powers, bits, sizeof bits);
}

template <class R>
inline F add_group(const Operand* a, const PanelRow* b, size_t vector, F power, F accumulator) {
  // With 13 fraction bits the total is exact as a float. Longer totals need doubles, and only
  // eight of their terms are sure to fit 32 bits.
  constexpr bool kShort = R::kFraction <= 13;
  constexpr int kRun = kShort ? R::kGroup : 8;
  using Total = std::conditional_t<kShort, F, Doubles>;
  const I live = is_finite(accumulator);
  const F start = F(I(accumulator) & live);
  power = greater(power, F(I(binade(start)) & (start != 0)));
  const F unit = F(I(power) - (R::kFraction << 23)), scale = F((254 << 23) - I(unit));
  Total total{};
  I run = __builtin_convertvector(start * scale, I);
  for (int first = 0; first < R::kGroup; first += kRun, run = I{}) {
    for (int k = first; k < first + kRun; ++k)
      run += __builtin_convertvector(a[k].value * b[k].values[vector] * scale, I);
    total += __builtin_convertvector(run, Total);
  }
  total *= __builtin_convertvector(unit, Total);
  // Adding a number whose last bit is worth one step of a half rounds to nearest, ties to even.
  const F near = __builtin_convertvector(total, F);
  const Total large = __builtin_convertvector(binade(near) * (kShort ? 0x3p12f : 0x3p41f), Total);
  const F size = magnitude(__builtin_convertvector((total + large) - large, F));
  const I rounded = select(size > 65504, I{} + kExponent, I(size)) | (I(near) & kSign);
  return F(select(live, rounded, I(accumulator)));
}

// c [rows, columns] += a [rows, depth] b [depth, columns], for one matrix after another.
template <class R>
class Product {
 public:
  using Code = typename R::Code;

  Product(size_t rows, size_t depth, size_t columns)
      : rows_(rows),
        depth_(depth),
        columns_(columns),
        padded_((depth + R::kGroup - 1) / R::kGroup * R::kGroup),
        left_(rows * padded_),
        panel_(padded_) {}

  void operator()(const Code* a, const Code* b, uint16_t* c) {
    for (size_t m = 0; m < rows_; ++m)
      for (size_t k = 0; k < depth_; ++k) left_[m * padded_ + k] = operand(a[m * depth_ + k]);
    for (size_t first = 0; first < columns_; first += kColumns) {
      const size_t count = std::min(kColumns, columns_ - first);
      load_panel(b + first, count);
      for (size_t m = 0; m < rows_; ++m)
        add_row(left_.data() + m * padded_, c + m * columns_ + first, count);
    }
  }

 private:
  void load_panel(const Code* b, size_t count) {
    for (size_t k = 0; k < depth_; ++k) {
      float values[kColumns] = {};
      uint8_t exponents[kColumns] = {};
      for (size_t n = 0; n < count; ++n) {
        const Operand factor = operand(b[k * columns_ + n]);
        values[n] = factor.value, exponents[n] = uint8_t(factor.exponents);
      }
      std::memcpy(panel_[k].values, values, sizeof values);
      std::memcpy(&panel_[k].exponents, exponents, sizeof exponents);
    }
  }

  void add_row(const Operand* a, uint16_t* c, size_t count) const {
    int32_t halves[kColumns] = {};
    I bits[kVectors];
    F sums[kVectors], powers[kVectors];
    std::copy_n(c, count, halves);
    std::memcpy(bits, halves, sizeof bits);
    for (size_t v = 0; v < kVectors; ++v) sums[v] = from_half(bits[v]);
    for (size_t k = 0; k < padded_; k += R::kGroup) {
      greatest_products<R>(a + k, &panel_[k], powers);
      for (size_t v = 0; v < kVectors; ++v)
        sums[v] = add_group<R>(a + k, &panel_[k], v, powers[v], sums[v]);
    }
    for (size_t v = 0; v < kVectors; ++v) bits[v] = to_half(sums[v]);
    std::memcpy(halves, bits, sizeof bits);
    for (size_t n = 0; n < count; ++n) c[n] = uint16_t(halves[n]);
  }

  const size_t rows_, depth_, columns_, padded_;  // the last group is filled up with zeros
  std::vector<Operand> left_;
  std::vector<PanelRow> panel_;
};

}  // namespace relume::exact
