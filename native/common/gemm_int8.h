// The GEMMs of int8 precision: a block's matrices in 8 bits, with a scale for each output.
//
// Operands stay FP32 everywhere else. A GEMM quantizes its own to 8 bits, with a scale for each
// token and each kByteRows channels, so nothing has to be calibrated.
#pragma once

#include "gemm.h"

namespace relume {
namespace {

constexpr int kByteRows = 128;

// Adds four products of a signed byte and an unsigned one to each lane's whole number. Around the
// intrinsics that would update the sum, GCC 12 copies every sum twice in each turn of a loop.
INLINE F dot_bytes(F sum, F operand, F weight) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(operand));
#elif defined(__AVX512F__)  // emulated
  sum = F(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weight), __m512i(operand)));
#else
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weight), __m256i(operand));
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
#endif
  return sum;
}

// A packed matrix with kBytePack inputs to a unit, offset by kByteWeight + 1 to be unsigned. One
// more row ends each panel, and holds its scales.
struct Int8Matrix {
  const Unit* data = nullptr;
  int rows = 0;  // inputs
  const float* scales = data + rows / kBytePack * kPanel;

  INLINE Index offset(int n) const { return Index(n) * (rows / kBytePack + 1); }
  INLINE const Unit* at(int n, int j, int k) const { return data + offset(n) + k * kPanel + j; }
  INLINE static F add(F sum, F operand, F weight) { return dot_bytes(sum, operand, weight); }
  Int8Matrix from_row(int k) const { return {at(0, 0, k / kBytePack), rows, scales}; }
  Int8Matrix from_output(int n) const { return {data + offset(n), rows, scales + offset(n)}; }
};

struct QuantizedTile {
  alignas(64) Unit bytes[kByteRows / kBytePack * kTile];
  alignas(64) float scales[kTile], offsets[kTile];  // the latter undo those of the weights
  int rows;

  [[gnu::noinline]] QuantizedTile(const float* x, int channels) : rows(channels / kBytePack) {
    for (int t = 0; t < kTile; t += kWidth) {
      F sizes[kBytePack] = {splat(0x1p-60f)};
      for (int k = 0; k < channels; k += kBytePack) {
        UNROLL for (int j = 0; j < kBytePack; ++j) {
          sizes[j] = max(abs(From{x}(k + j, t)), sizes[j]);
        }
      }
      const F scale = max(max(sizes[0], sizes[1]), max(sizes[2], sizes[3])) * (1.f / 127);
      const F factor = 1.f / scale;
      F sum{};
      for (int k = 0; k < rows; ++k) {
        U unit{};
        UNROLL for (int j = 0; j < kBytePack; ++j) {
          // Adding this leaves the nearest whole number in the lowest bits.
          unit |= (U(From{x}(k * kBytePack + j, t) * factor + 0x1.8p23f) & 255) << 8 * j;
        }
        store(bytes + k * kTile + t, F(unit));
        sum = dot_bytes(sum, F(unit), F(U{} + 0x01010101u));
      }
      store(scales + t, scale);
      store(offsets + t, F(I(sum) * -(kByteWeight + 1)));
    }
  }

  template <class Start, class Finish>
  INLINE void times(Int8Matrix w, int outputs, Start start, Finish finish) const {
    gemm_span<true>(
        bytes, {0, rows}, w, {0, outputs}, [&](int, int t) INLINED { return load(offsets + t); },
        [&](int n, int t, Panel& panel) INLINED {
          UNROLL for (int j = 0; j < kPanel; ++j) {
            const F sum = __builtin_convertvector(I(panel[j]), F) * load(scales + t);
            panel[j] = sum * w.scales[w.offset(n) + j] + start(n + j, t);
          }
          finish(n, t, panel);
        });
  }
};

[[gnu::noinline]] inline void add_rows(const Unit* x, Span rows, Int8Matrix w, float* sum) {
  QuantizedTile(x + rows.first * kTile, rows.count)
      .times(w.from_row(rows.first), kSlice, From{sum}, ToFloat{sum});
}

template <class Start, class Finish>
INLINE void gemm(const Unit* x, int rows, Int8Matrix w, int outputs, Start start, Finish finish) {
  if (rows > kByteRows) return blocked_gemm<kByteRows>(x, rows, w, outputs, start, finish);
  QuantizedTile(x, rows).times(w, outputs, start, finish);
}

}  // namespace
}  // namespace relume
