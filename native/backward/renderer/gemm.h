// GEMMs on strips. A strip is 32 channels of a tile's 64 tokens, as [token][32].
//
// Channels lie along the vector lanes, unlike in the engine, because then a weight's gradient needs
// no transposition.
#pragma once

#include "../../common/arithmetic.h"
#include "contract.h"

namespace relume::renderer_backward {
namespace {

constexpr int kSide = 32;
constexpr int kSquare = kSide * kSide, kStripSize = kTile * kSide;
constexpr int kVectors = kSide / kWidth;
constexpr int kRows = (kStrip == 4 ? 16 : 8) / kVectors;  // their sums fill half the registers

using Sums = F[kRows][kVectors];

// Adds the product of kRows rows of a, read with those steps, and kDepth rows of b.
template <int kDepth, int kRowStep, int kDepthStep>
INLINE void accumulate(Sums& sums, const float* a, const float* b) {
  _Pragma("GCC unroll 2") for (int k = 0; k < kDepth; ++k) {
    F row[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(b + k * kSide + v * kWidth);
    UNROLL for (int m = 0; m < kRows; ++m) {
      const F factor = broadcast(a + m * kRowStep + k * kDepthStep);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = dot(sums[m][v], factor, row[v]);
    }
  }
}

#if defined(__AVX512BF16__)
constexpr int kHeld = 4;  // strips that a GEMM rounds at a time

// Room for kCount rows of 32 floats, as BF16.
template <int kCount>
struct Operand {
  alignas(64) Unit units[kCount * kSide / 2];

  // Paired for a sum along each row.
  [[gnu::noinline]] const Unit* along(const float* rows, Index count) {
    _Pragma("GCC unroll 8") for (Index row = 0; row < count; ++row) {
      const float* from = rows + row * kSide;
      store(units + row * kWidth, F(_mm512_cvtne2ps_pbh(load(from + kWidth), load(from))));
    }
    return units;
  }

  // Paired for a sum over the rows.
  [[gnu::noinline]] const Unit* across(const float* rows, Index count) {
    _Pragma("GCC unroll 4") for (Index row = 0; row < count; row += 2) {
      UNROLL for (int c = 0; c < kSide; c += kWidth) {
        const F pair[] = {load(rows + row * kSide + c), load(rows + (row + 1) * kSide + c)};
        store(units + row * (kSide / 2) + c, pack<false>(pair));
      }
    }
    return units;
  }
};
#else
constexpr int kHeld = 1 << 10;

template <int>
struct Operand {  // FP32 rows are used where they lie
  const Unit* along(const float* rows, Index) { return rows; }
  const Unit* across(const float* rows, Index) { return rows; }
};
#endif

// Calls finish(offset in a strip, value) for the product of `count` strips with [32 count][32].
template <class Finish>
INLINE void gemm(const float* strips, int count, const float* b, Finish finish) {
  constexpr int kDepth = kSide / kPack;
  Operand<kHeld * kTile> left;
  Operand<kHeld * kSide> right;
  alignas(64) float partial[kStripSize];
  for (int done = 0; done < count; done += kHeld) {
    const int held = count - done < kHeld ? count - done : kHeld;
    const Unit* rows = left.along(strips + done * kStripSize, held * kTile);
    const Unit* squares = right.across(b + done * kSquare, held * kSide);
    for (unsigned first = 0; first < kStripSize; first += kRows * kSide) {
      Sums sums;
      const auto each = [&](auto visit) INLINED {
        UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
          visit(first + i * kWidth, sums[i / kVectors][i % kVectors]);
        }
      };
      each([&](unsigned i, F& sum) INLINED { sum = done ? load(partial + i) : F{}; });
      int s = 0;
      do {
        const Unit* a = rows + (s * kStripSize + first) / kPack;
        accumulate<kDepth, kDepth, 1>(sums, a, squares + s * (kSquare / kPack));
      } while (++s < held);
      if (done + held < count) {
        each([&](unsigned i, F sum) INLINED { store(partial + i, sum); });
      } else {
        each(finish);
      }
    }
  }
}

[[gnu::noinline]] void gemm_to(const float* strips, int count, const float* b, float* to) {
  gemm(strips, count, b, [=](int i, F v) INLINED { store(to + i, v); });
}

// The product of `count` transposed strips with the strip b, as [32 count][32].
template <bool kAdd>
[[gnu::noinline]] void gemm_transposed(const float* strips, int count, const float* b, float* to) {
  Operand<kTile> left, right;
  const Unit* rows = right.across(b, kTile);
  for (int s = 0; s < count; ++s) {
    const Unit* columns = left.across(strips + s * kStripSize, kTile);
    for (int column = 0; column < kSide; column += kRows, to += kRows * kSide) {
      Sums sums{};
      accumulate<kTile / kPack, 1, kSide>(sums, columns + column, rows);
      UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
        const F sum = sums[i / kVectors][i % kVectors];
        store(to + i * kWidth, kAdd ? load(to + i * kWidth) + sum : sum);
      }
    }
  }
}

// Each half of a strip's tokens, as [channel][token].
[[gnu::noinline]] void transpose(const float* strip, float* to) {
  for (int t = 0; t < kTile; t += kWidth) {
    for (int c = 0; c < kSide; c += kWidth) {
      F rows[kWidth], next[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) rows[i] = load(strip + (t + i) * kSide + c);
      UNROLL for (int round = 1; round < kWidth; round *= 2) {
        UNROLL for (int i = 0; i < kWidth / 2; ++i) {
          next[i] = alternate<1, 0>(rows[2 * i], rows[2 * i + 1]);
          next[kWidth / 2 + i] = alternate<1, 1>(rows[2 * i], rows[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < kWidth; ++i) rows[i] = next[i];
      }
      float* corner = to + t / kSide * kSquare + c * kSide + t % kSide;
      UNROLL for (int i = 0; i < kWidth; ++i) store(corner + i * kSide, rows[i]);
    }
  }
}

// For each token, the sum of term(offset) over its channels.
template <class Term>
INLINE void sum_channels(float* totals, Term term) {
  for (int t = 0; t < kTile; t += kWidth) {
    F sums[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) {
      sums[i] = term((t + i) * kSide);
      UNROLL for (int c = kWidth; c < kSide; c += kWidth) sums[i] += term((t + i) * kSide + c);
    }
    UNROLL for (int left = kWidth / 2; left > 0; left /= 2) {
      UNROLL for (int i = 0; i < left; ++i) {
        const F a = sums[2 * i], b = sums[2 * i + 1];
        sums[i] = alternate<1, 0>(a, b) + alternate<1, 1>(a, b);
      }
    }
    store(totals + t, sums[0]);
  }
}

// Fills a strip with value(offset, token).
template <class Value>
INLINE void fill(float* strip, Value value) {
  for (int t = 0; t < kTile; ++t) {
    UNROLL for (int i = t * kSide; i < (t + 1) * kSide; i += kWidth) store(strip + i, value(i, t));
  }
}

}  // namespace
}  // namespace relume::renderer_backward
