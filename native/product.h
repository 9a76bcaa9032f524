// The matrix product of one tile, with its first value and its last step fused in.
//
// A tile is rows of 64 tokens: one row per channel in FP32, one per kPack channels as an operand.
#pragma once

#include "arithmetic.h"

namespace relume {
namespace {

using Panel = F[kPanel];  // consecutive channels of the same tokens

// Where the unit for operand row k and output n + j lies, n being a multiple of kPanel.
struct Packed {
  const Unit* data;
  INLINE const Unit* at(int n, int j, int k, int rows) const {
    return data + Index(n) * rows + Index(k) * kPanel + j;
  }
};
struct Keys {  // an operand tile whose tokens are the outputs
  const Unit* data;
  INLINE const Unit* at(int n, int j, int k, int) const { return data + Index(k) * kTile + n + j; }
};
struct Values {  // rows from store_along_tokens
  const Unit* data;
  INLINE const Unit* at(int n, int j, int k, int) const {
    return data + Index(n + j) * (kTile / kPack) + k;
  }
};

struct FromZero {
  INLINE F operator()(int, int) const { return F{}; }
};
struct From {
  const float* tile;
  INLINE F operator()(int n, int t) const { return load(tile + n * kTile + t); }
};

// Calls finish(n, t, panel) with start(n + j, t) + the sum over `rows` rows of x times w.
// kOperand is false for an x in FP32.
template <bool kOperand = true, class Weights, class Start, class Finish>
INLINE void product(const Unit* x, int rows, Weights w, int outputs, Start start, Finish finish) {
  for (int n = 0; n < outputs; n += kPanel) {
    for (int t = 0; t < kTile; t += kStrip * kWidth) {
      Panel sums[kStrip];
      UNROLL for (int m = 0; m < kStrip; ++m) {
        UNROLL for (int j = 0; j < kPanel; ++j) sums[m][j] = start(n + j, t + m * kWidth);
      }
      int k = 0;
      _Pragma("GCC unroll 2") do {
        F tokens[kStrip];
        UNROLL for (int m = 0; m < kStrip; ++m) {
          tokens[m] = load(x + Index(k) * kTile + t + m * kWidth);
        }
        UNROLL for (int j = 0; j < kPanel; ++j) {
          const F weight = broadcast(w.at(n, j, k, rows));
          UNROLL for (int m = 0; m < kStrip; ++m) {
            F& sum = sums[m][j];
            sum = kOperand ? dot(sum, tokens[m], weight) : sum + tokens[m] * weight;
          }
        }
      }
      while (++k < rows);
      UNROLL for (int m = 0; m < kStrip; ++m) finish(n, t + m * kWidth, sums[m]);
    }
  }
}

// Rounds a panel in place and stores it as operand rows, `stride` apart, from channel n.
template <bool kFp8, bool kBounded = false>
INLINE void store_operand(Unit* to, int stride, int n, Panel& panel) {
  UNROLL for (F& v : panel) v = r8<kFp8, kBounded>(v);
  to += Index(unsigned(n) / kPack) * stride;
  UNROLL for (int j = 0; j < kPanel; j += kPack)
      store(to + j / kPack * stride, pack<kFp8>(panel + j));
}

INLINE void load_operand(const Unit* from, int stride, int n, Panel& panel) {
  from += Index(unsigned(n) / kPack) * stride;
  UNROLL for (int j = 0; j < kPanel; ++j) panel[j] =
      unpack(load(from + j / kPack * stride), j % kPack);
}

template <bool kFp8>
struct ToOperand {
  Unit* tile;
  INLINE void operator()(int n, int t, Panel& panel) const {
    store_operand<kFp8>(tile + t, kTile, n, panel);
  }
};
struct ToFloat {
  float* tile;
  INLINE void operator()(int n, int t, const Panel& panel) const {
    UNROLL for (int j = 0; j < kPanel; ++j) store(tile + (n + j) * kTile + t, panel[j]);
  }
};

// Hands a value to the next half of a block: as its operand, and scaled as the start of its sum.
template <bool kFp8>
struct ToResidual {
  Unit* operand;
  float* sum;
  const float* scale;
  bool wide;  // the skip path carries the value before rounding

  INLINE void operator()(int n, int t, Panel& panel) const {
    if (!kFp8 || wide) start_sum(n, t, panel);
    store_operand<kFp8>(operand + t, kTile, n, panel);
    if (kFp8 && !wide) start_sum(n, t, panel);
  }
  INLINE void start_sum(int n, int t, const Panel& panel) const {
    UNROLL for (int j = 0; j < kPanel; ++j)
        store(sum + (n + j) * kTile + t, panel[j] * scale[n + j]);
  }
};

}  // namespace
}  // namespace relume
