// A GEMM's terms go in consecutive groups. A group's terms and the accumulator are aligned to
// the greatest exponent among them, cut to whole numbers, added exactly, and rounded to a half.
#include "gemm.h"

#include <memory>
#include <type_traits>

#include "formats.h"

#define UNROLL _Pragma("GCC unroll 4")

namespace relume::exact {
namespace {

constexpr int kVectors = 4, kColumns = kVectors * kWidth;  // of the result, made at once
using Bytes = uint8_t __attribute__((vector_size(kColumns)));
using Doubles = double __attribute__((vector_size(8 * kWidth)));

struct PanelRow {
  F values[kVectors];
  Bytes exponents;
};

template <class Code, int kGroup, int kFraction, int kLeastExponent>
class Gemm {
 public:
  static void run(const Job& job) {
    Gemm gemm(job);
    for (size_t i = 0; i < job.count; ++i)
      gemm.add(static_cast<const Code*>(job.a) + i * job.rows * job.depth,
               static_cast<const Code*>(job.b) + i * job.depth * job.columns,
               job.c + i * job.rows * job.columns);
  }

 private:
  // With 13 fraction bits a group's total is exact as a float. Longer totals need doubles, and only
  // eight of their terms are sure to fit 32 bits.
  static constexpr bool kShort = kFraction <= 13;
  static constexpr int kRun = kShort ? kGroup : 8;
  using Total = std::conditional_t<kShort, F, Doubles>;

  explicit Gemm(const Job& job)
      : job_(job),
        padded_((job.depth + kGroup - 1) / kGroup * kGroup),
        left_(new Operand[job.rows * padded_]()),
        panel_(new PanelRow[padded_]()) {}

  void add(const Code* a, const Code* b, uint16_t* c) {
    const size_t rows = job_.rows, depth = job_.depth, columns = job_.columns;
    for (size_t m = 0; m < rows; ++m)
      for (size_t k = 0; k < depth; ++k) left_[m * padded_ + k] = operand(a[m * depth + k]);
    for (size_t first = 0; first < columns; first += kColumns) {
      const size_t count = columns - first < kColumns ? columns - first : kColumns;
      for (size_t k = 0; k < depth; ++k) load(b + k * columns + first, count, panel_[k]);
      for (size_t m = 0; m < rows; ++m)
        add_row(left_.get() + m * padded_, c + m * columns + first, count);
    }
  }

  static void load(const Code* b, size_t count, PanelRow& row) {
    float values[kColumns] = {};
    uint8_t exponents[kColumns] = {};
    for (size_t n = 0; n < count; ++n) {
      const Operand factor = operand(b[n]);
      values[n] = factor.value, exponents[n] = uint8_t(factor.exponents);
    }
    __builtin_memcpy(row.values, values, sizeof values);
    __builtin_memcpy(&row.exponents, exponents, sizeof exponents);
  }

  void add_row(const Operand* a, uint16_t* c, size_t count) const {
    int32_t halves[kColumns] = {};
    I bits[kVectors];
    F sums[kVectors];
    for (size_t n = 0; n < count; ++n) halves[n] = c[n];
    __builtin_memcpy(bits, halves, sizeof bits);
    for (int v = 0; v < kVectors; ++v) sums[v] = from_half(bits[v]);
    for (size_t k = 0; k < padded_; k += kGroup) add_group(a + k, panel_.get() + k, sums);
    for (int v = 0; v < kVectors; ++v) bits[v] = to_half(sums[v]);
    __builtin_memcpy(halves, bits, sizeof bits);
    for (size_t n = 0; n < count; ++n) c[n] = uint16_t(halves[n]);
  }

  // Two to the greatest exponent among each column's products.
  static void greatest_products(const Operand* a, const PanelRow* b, F* powers) {
    Bytes top = Bytes{} + uint8_t(kLeastExponent + 2 * Operand::kBias);
    for (int k = 0; k < kGroup; ++k) {
      const Bytes sum = Bytes(I{} + int32_t(a[k].exponents)) + b[k].exponents;
      top = sum > top ? sum : top;
    }
    int32_t bits[kColumns];
    for (int n = 0; n < kColumns; ++n) bits[n] = (top[n] - 2 * Operand::kBias + 127) << 23;
    __builtin_memcpy(powers, bits, sizeof bits);
  }

  static void add_group(const Operand* a, const PanelRow* b, F* sums) {
    F powers[kVectors], scales[kVectors];
    I runs[kVectors];
    Total totals[kVectors] = {};
    greatest_products(a, b, powers);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F start = F(I(sums[v]) & is_finite(sums[v]));
      powers[v] = greater(powers[v], F(I(binade(start)) & (start != 0)));
      scales[v] = F((254 << 23) - I(powers[v])) * float(1 << kFraction);  // over the power
      runs[v] = __builtin_convertvector(start * scales[v], I);
    }
    for (int first = 0; first < kGroup; first += kRun) {
      UNROLL for (int k = first; k < first + kRun; ++k) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          runs[v] += __builtin_convertvector(a[k].value * b[k].values[v] * scales[v], I);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[v] += __builtin_convertvector(runs[v], Total);
        runs[v] = I{};
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F unit = F(I(powers[v]) - (kFraction << 23));
      const Total total = totals[v] * __builtin_convertvector(unit, Total);
      // Adding a number whose last bit is worth one step of a half rounds to nearest, ties to even.
      const F rough = __builtin_convertvector(total, F);
      const Total large =
          __builtin_convertvector(binade(rough) * (kShort ? 0x3p12f : 0x3p41f), Total);
      const F size = magnitude(__builtin_convertvector((total + large) - large, F));
      const I rounded = select(size > 65504, I{} + kExponent, I(size)) | (I(rough) & kSign);
      sums[v] = F(select(is_finite(sums[v]), rounded, I(sums[v])));  // infinity and NaN stay
    }
  }

  const Job job_;
  const size_t padded_;  // the last group is filled up with zeros
  const std::unique_ptr<Operand[]> left_;
  const std::unique_ptr<PanelRow[]> panel_;
};

}  // namespace

void RELUME_GEMM(const Job& job) {
  if (job.blackwell && job.halves) return Gemm<uint16_t, 16, 25, -14>::run(job);
  if (job.blackwell) return Gemm<uint8_t, 32, 25, -14>::run(job);
  if (job.halves) return Gemm<uint16_t, 8, 24, -21>::run(job);
  Gemm<uint8_t, 16, 13, -21>::run(job);
}

}  // namespace relume::exact
