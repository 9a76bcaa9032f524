// Products of strips. A strip is 32 channels of a tile's 64 tokens, as [token][32].
//
// Channels lie along the vector lanes, unlike in the engine, because then a weight's gradient needs
// no transposition.
#pragma once

#include "../arithmetic.h"
#include "halves.h"

namespace relume::learning {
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
      UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] += factor * row[v];
    }
  }
}

// Calls finish(offset in a strip, value) for the product of `count` strips with [32 count][32].
template <class Finish>
INLINE void multiply(const float* strips, int count, const float* b, Finish finish) {
  for (int first = 0; first < kStripSize; first += kRows * kSide) {
    Sums sums{};
    int s = 0;
    do {
      accumulate<kSide, kSide, 1>(sums, strips + s * kStripSize + first, b + s * kSquare);
    } while (++s < count);
    UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      finish(first + i * kWidth, sums[i / kVectors][i % kVectors]);
    }
  }
}

[[gnu::noinline]] void multiply_to(const float* strips, int count, const float* b, float* to) {
  multiply(strips, count, b, [=](int i, F v) INLINED { store(to + i, v); });
}

// The product of `count` transposed strips with the strip b, as [32 count][32].
template <bool kAdd>
[[gnu::noinline]] void correlate(const float* strips, int count, const float* b, float* to) {
  for (int row = 0; row < count * kSide; row += kRows, to += kRows * kSide) {
    Sums sums{};
    accumulate<kTile, 1, kSide>(sums, strips + row / kSide * kStripSize + row % kSide, b);
    UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      const F sum = sums[i / kVectors][i % kVectors];
      store(to + i * kWidth, kAdd ? load(to + i * kWidth) + sum : sum);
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
}  // namespace relume::learning
