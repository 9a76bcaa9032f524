// The GEMM of one tile, with its starting value and its epilogue fused in.
//
// A tile is rows of 64 tokens: one row per channel in FP32, one per kPack channels as an operand.
#pragma once

#include "amx.h"
#include "arithmetic.h"

namespace relume {
namespace {

constexpr int kDeepRows = 256;

using Panel = F[kPanel];  // consecutive channels of the same tokens

// Where the unit for operand row k and output n + j lies, n being a multiple of kPanel.
// kDeep says that there may be more rows than the nearest cache holds.
struct Packed {
  static constexpr bool kAdjacent = !kByOutput, kDeep = !kByOutput;
  const Unit* data;
  int rows;

  INLINE const Unit* at(int n, int j, int k) const {
    if constexpr (kByOutput) return data + Index(n + j) * rows + k;
    return data + Index(n) * rows + Index(k) * kPanel + j;
  }
  Packed from_row(int k) const { return {at(0, 0, k), rows}; }
  Packed from_output(int n) const { return {at(n, 0, 0), rows}; }
};
struct Keys {  // an operand tile whose tokens are the outputs
  static constexpr bool kAdjacent = true, kDeep = false;
  const Unit* data;
  INLINE const Unit* at(int n, int j, int k) const { return data + Index(k) * kTile + n + j; }
};
struct Values {  // rows from store_along_tokens
  static constexpr bool kAdjacent = false, kDeep = false;
  const Unit* data;
  INLINE const Unit* at(int n, int j, int k) const {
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

struct ToFloat {
  float* tile;
  INLINE void operator()(int n, int t, const Panel& panel) const {
    UNROLL for (int j = 0; j < kPanel; ++j) store(tile + (n + j) * kTile + t, panel[j]);
  }
};

// Hands FP32 rows to `finish`, as the outputs in `span`.
template <class Finish>
INLINE void finish_rows(const float* rows, Span span, Finish finish) {
  for (int n = 0; n < span.count; n += kPanel) {
    for (int t = 0; t < kTile; t += kWidth) {
      Panel panel;
      UNROLL for (int j = 0; j < kPanel; ++j) panel[j] = From{rows}(n + j, t);
      finish(span.first + n, t, panel);
    }
  }
}

// The micro-kernel: adds one row of x times the weights of outputs n... to a strip of sums.
template <bool kOperand, class Layout, int kVectors>
INLINE void add_row(Panel (&sums)[kVectors], const Unit* x, Layout w, int n, int k) {
  F tokens[kVectors];
  UNROLL for (int m = 0; m < kVectors; ++m) tokens[m] = load(x + Index(k) * kTile + m * kWidth);
#if defined(RELUME_NEON)
  if constexpr (kOperand && Layout::kAdjacent) {
    const F weights = load(w.at(n, 0, k));
    UNROLL for (int m = 0; m < kVectors; ++m) {
      sums[m][0] = dot_lane<0>(sums[m][0], tokens[m], weights);
      sums[m][1] = dot_lane<1>(sums[m][1], tokens[m], weights);
      sums[m][2] = dot_lane<2>(sums[m][2], tokens[m], weights);
      sums[m][3] = dot_lane<3>(sums[m][3], tokens[m], weights);
    }
    return;
  }
#endif
  UNROLL for (int j = 0; j < kPanel; ++j) {
    const F weight = broadcast(w.at(n, j, k));
    UNROLL for (int m = 0; m < kVectors; ++m) {
      F& sum = sums[m][j];
      if constexpr (requires { Layout::add; }) {
        sum = Layout::add(sum, tokens[m], weight);
      } else {
        sum = kOperand ? dot(sum, tokens[m], weight) : sum + tokens[m] * weight;
      }
    }
  }
}

#if defined(RELUME_AMX)
// `gemm_span` on the matrix registers, for whole squares of rows and a last block of 16 outputs or
// more. Sums are made 32 outputs by 32 tokens at a time, and finished while the next are being
// multiplied.
template <class Start, class Finish>
INLINE void gemm_amx(const Unit* x, int rows, const Unit* w, Index stride, int outputs, Start start,
                     Finish finish) {
  constexpr int kSide = 2 * kSquare;
  alignas(64) float sums[kSide * kSide], first[kSide * kSide];
  const int blocks = (outputs + kSide - 1) / kSide * 2;
  // Where a last block has too few outputs, its second square overlaps its first.
  const auto second_of = [=](int n) {
    return outputs - n < kSide ? outputs - n - kSquare : kSquare;
  };
  const auto each_panel = [&](int block, auto visit) INLINED {
    const int n = block / 2 * kSide, t = block % 2 * kSide, second = second_of(n);
    _Pragma("GCC unroll 1") for (int i = 0; i < kSquare + second; i += kPanel) {
      const int row = i < kSquare ? i : i + kSquare - second;
      UNROLL for (int m = 0; m < kSide; m += kWidth)
          visit(n + i, t + m, i * kSide + m, row * kSide + m);
    }
  };
  bool waiting = false;
  for (int block = 0; block <= blocks; ++block) {
    const int n = block / 2 * kSide, t = block % 2 * kSide, second = second_of(n);
    if (block < blocks) {
      if constexpr (__is_same(Start, FromZero)) {
        clear_sums();
      } else if constexpr (__is_same(Start, From)) {
        load_sums(start.tile + n * kTile + t, kTile, second);
      } else {
        each_panel(block, [&](int output, int token, int at, int) INLINED {
          UNROLL for (int j = 0; j < kPanel; ++j)
              store(first + at + j * kSide, start(output + j, token));
        });
        load_sums(first, kSide, second);
      }
      add_to_sums(x + t, rows, w + n * stride, stride, second);
    }
    if (waiting) {
      each_panel(block - 1, [&](int output, int token, int, int at) INLINED {
        Panel panel;
        UNROLL for (int j = 0; j < kPanel; ++j) panel[j] = load(sums + at + j * kSide);
        finish(output, token, panel);
      });
    }
    waiting = block < blocks && !(__is_same(Finish, ToFloat) && second == kSquare);
    if (waiting) {
      store_sums(sums, kSide);
    } else if constexpr (__is_same(Finish, ToFloat)) {
      if (block < blocks) store_sums(finish.tile + n * kTile + t, kTile);
    }
  }
}
#endif

// Calls finish(n, t, panel) for the outputs in `span`, with start(n + j, t) + the sum over `rows`
// of x times w. Meanwhile it fetches `ahead`, if any: half a cache line for each row of each panel.
template <bool kOperand, class Layout, class Start, class Finish, class Ahead = std::nullptr_t>
INLINE void gemm_span(const Unit* x, Span rows, Layout w, Span span, Start start, Finish finish,
                      Ahead ahead = nullptr) {
#if defined(RELUME_AMX)
  constexpr bool kKeys = __is_same(Layout, Keys);
  const bool whole = kKeys ? rows.count == kSquare : rows.count % kSquare == 0;
  const bool from_start = (rows.first | span.first) == 0;
  if (kOperand && whole && from_start && (span.count - 1) % (2 * kSquare) >= kSquare - 1) {
    alignas(64) Unit turned[kKeys ? kTile * kSquare : 1];
    if constexpr (kKeys) tokens_as_outputs(w.data, turned);
    const Index stride = kKeys ? kSquare : w.at(0, 1, 0) - w.data;
    return gemm_amx(x, rows.count, kKeys ? turned : w.data, stride, span.count, start, finish);
  }
#endif
  for (int n = span.first; n < span.first + span.count; n += kPanel) {
    const auto strip = [&]<int kVectors>(int t) INLINED {
      Panel sums[kVectors];
      UNROLL for (int m = 0; m < kVectors; ++m) {
        UNROLL for (int j = 0; j < kPanel; ++j) sums[m][j] = start(n + j, t + m * kWidth);
      }
      int k = rows.first;
      do {
        UNROLL for (int i = 0; i < kUnroll; ++i) add_row<kOperand>(sums, x + t, w, n, k + i);
        if constexpr (!__is_same(Ahead, std::nullptr_t)) {
          constexpr int kStep = kUnroll * kVectors * kWidth / 8;
          UNROLL for (int i = 0; i < kStep; i += kQuad) prefetch(ahead + i);
          ahead += kStep;
        }
      } while ((k += kUnroll) < rows.first + rows.count);
      UNROLL for (int m = 0; m < kVectors; ++m) finish(n, t + m * kWidth, sums[m]);
    };
    constexpr int kWhole = kTile - kTile % (kStrip * kWidth);
    for (int t = 0; t < kWhole; t += kStrip * kWidth) strip.template operator()<kStrip>(t);
    if constexpr (kWhole < kTile) strip.template operator()<(kTile - kWhole) / kWidth>(kWhole);
  }
}

[[gnu::noinline]] inline void add_rows(const Unit* x, Span rows, Packed w, float* sum) {
  gemm_span<true>(x, rows, w, {0, kSlice}, From{sum}, ToFloat{sum},
                  x + Index(rows.first + rows.count) * kTile);
}

// Takes a slice of outputs over kDepth rows at a time, which stay in the nearest cache. The sums
// keep their order.
template <int kDepth, class Layout, class Start, class Finish>
INLINE void blocked_gemm(const Unit* x, int rows, Layout w, int outputs, Start start,
                         Finish finish) {
  alignas(64) float sum[kSlice * kTile];
  for (int first = 0; first < outputs; first += kSlice) {
    for (int n = 0; n < kSlice; ++n) {
      for (int t = 0; t < kTile; t += kWidth) store(sum + n * kTile + t, start(first + n, t));
    }
    for (int k = 0; k < rows; k += kDepth) {
      add_rows(x, {k, rows - k < kDepth ? rows - k : kDepth}, w.from_output(first), sum);
    }
    finish_rows(sum, {first, kSlice}, finish);
  }
}

// `gemm_span` over all rows and outputs. kOperand is false for an x in FP32.
template <bool kOperand = true, class Layout, class Start, class Finish>
INLINE void gemm(const Unit* x, int rows, Layout w, int outputs, Start start, Finish finish) {
  if constexpr (kOperand && Layout::kDeep) {
    if (rows > kDeepRows) return blocked_gemm<64>(x, rows, w, outputs, start, finish);
  }
  gemm_span<kOperand>(x, {0, rows}, w, {0, outputs}, start, finish);
}

// Stores a panel as operand rows, `stride` apart, from channel n. kExact says that BF16 holds it.
template <bool kExact>
INLINE void store_packed(Unit* to, int stride, int n, const Panel& panel) {
  to += Index(unsigned(n) / kPack) * stride;
  UNROLL for (int j = 0; j < kPanel; j += kPack) {
    store(to + j / kPack * stride, pack<kExact>(panel + j));
  }
}

// The same after rounding the panel in place.
template <bool kFp8, bool kBounded = false>
INLINE void store_operand(Unit* to, int stride, int n, Panel& panel) {
  UNROLL for (F& v : panel) v = r8<kFp8, kBounded>(v);
  store_packed<kFp8>(to, stride, n, panel);
}

template <bool kFp8>
struct ToOperand {
  Unit* tile;
  INLINE void operator()(int n, int t, Panel& panel) const {
    store_operand<kFp8>(tile + t, kTile, n, panel);
  }
};

// Hands a value to the block's next sublayer: as its operand, and scaled as the start of its sum.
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
