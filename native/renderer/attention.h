// Cosine attention of one head for one tile of queries.
#pragma once

#include "tile.h"

namespace relume {
namespace {

constexpr int kHeadRows = kHeadWidth / kPack;
constexpr int kHeadUnits = kHeadRows * kTile;

struct Head {  // three operand tiles in a row
  Unit* q;
  Unit* k = q + kHeadUnits;
  Unit* v = k + kHeadUnits;
};

template <bool kFp8>
INLINE void normalise(const float* raw, float length, Unit* to) {
  for (int t = 0; t < kTile; t += kWidth) {
    Panel squares{};
    UNROLL for (int n = 0; n < kHeadWidth; n += kPanel) {
      UNROLL for (int j = 0; j < kPanel; ++j) {
        const F v = load(raw + (n + j) * kTile + t);
        squares[j] += v * v;
      }
    }
    const F total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    const F factor = length / sqrt(max(total, splat(kLeastSquaredLength)));
    UNROLL for (int n = 0; n < kHeadWidth; n += kPanel) {
      Panel panel;
      UNROLL for (int j = 0; j < kPanel; ++j) panel[j] = load(raw + (n + j) * kTile + t) * factor;
      store_operand<kFp8>(to + t, kTile, n, panel);
    }
  }
}

INLINE Matrix head_matrices(const Block& block, int h, Weights& weights) {
  return weights.columns(block.qkv, block.width, {3 * h * kHeadWidth, 3 * kHeadWidth});
}

// The queries, keys and values of head h. `raw` is 32 FP32 rows to work in.
template <bool kFp8>
[[gnu::noinline]] void project_head(const Block& block, int h, Matrix w, const Unit* y, Head to,
                                    float* raw) {
  const int rows = w.rows;
  const auto part = [w](int i) { return w.from_output(i * kHeadWidth); };
  const float scale = block.head_scale[h] * (block.kind == Kind::global ? 5.65625f : 1.f);
  if constexpr (kByteWeight != 0) {  // one GEMM, so that y is rounded once
    gemm(y, rows, w, 3 * kHeadWidth, FromZero{}, ToFloat{to.q});
    normalise<false>(to.q, scale, to.q);
    normalise<false>(to.k, 1.f, to.k);
    return;
  }
  for (int i = 0; i < 2; ++i) {
    gemm(y, rows, part(i), kHeadWidth, FromZero{}, ToFloat{raw});
    normalise<kFp8>(raw, i ? 1.f : scale, i ? to.k : to.q);
  }
  gemm(y, rows, part(2), kHeadWidth, FromZero{}, [=](int n, int t, Panel& panel) INLINED {
    UNROLL for (int j = 0; j < kPanel; ++j) {
      store_along_tokens(to.v + (n + j) * (kTile / kPack), t, r8<kFp8>(panel[j]));
    }
  });
}

// Turns a panel of scores into weights, and adds them to their queries' totals.
template <F kExp(F)>
INLINE void weigh(Panel& panel, float* total) {
  UNROLL for (F& v : panel) v = kExp(v);
  store(total, load(total) + ((panel[0] + panel[1]) + (panel[2] + panel[3])));
}

INLINE void invert(float* totals) {
  for (int t = 0; t < kTile; t += kWidth) store(totals + t, 1.f / load(totals + t));
}

template <bool kFp8>
INLINE void store_scaled(Unit* to, int n, int t, Panel& panel, const float* factors) {
  UNROLL for (F& v : panel) v *= load(factors + t);
  store_operand<kFp8>(to + t, kTile, n, panel);
}

// `weights` is 64 FP32 rows to work in.
template <bool kFp8>
[[gnu::noinline]] void window_attention(Head head, const float* position_bias, float* weights,
                                        Unit* out) {
  alignas(64) float totals[kTile] = {};
  gemm(head.q, kHeadRows, Keys{head.k}, kTile, From{position_bias},
       [&](int n, int t, Panel& panel) INLINED {
         weigh<window_exp>(panel, totals + t);
         if constexpr (kFp8) {
           ToFloat{weights}(n, t, panel);
         } else {
           store_operand<false>(weights + t, kTile, n, panel);
         }
       });
  invert(totals);
  if constexpr (kFp8) {
    // fp8 rounds the probabilities, so it cannot leave the division until after the GEMM.
    for (int n = 0; n < kTile; n += kPanel) {
      for (int t = 0; t < kTile; t += kWidth) {
        Panel panel;
        UNROLL for (int j = 0; j < kPanel; ++j) panel[j] =
            From{weights}(n + j, t) * load(totals + t);
        store_operand<true, true>(weights + t, kTile, n, panel);
      }
    }
    gemm(weights, kTile / kPack, Values{head.v}, kHeadWidth, FromZero{}, ToOperand<true>{out});
  } else {
    gemm(weights, kTile / kPack, Values{head.v}, kHeadWidth, FromZero{},
         [&](int n, int t, Panel& panel)
             INLINED { store_scaled<false>(out, n, t, panel, totals); });
  }
}

// From scratch.x to head h's rows of scratch.mixed.
template <bool kFp8>
void window_head(const Block& block, int h, Matrix w, const Scratch& scratch) {
  const Head head{scratch.work + kTile * kTile};
  project_head<kFp8>(block, h, w, scratch.x, head, scratch.work);
  window_attention<kFp8>(head, block.position_bias + h * kTile * kTile, scratch.work,
                         scratch.mixed + h * kHeadUnits);
}

// Streams over `tokens` keys, whose tiles lie `stride` apart from `first`. `work` is 96 rows.
template <bool kFp8>
void global_attention(const Unit* q, Unit* first, Index stride, int tokens, float* work,
                      Unit* out) {
  alignas(64) float totals[kTile] = {};
  float* numerator = work;
  Unit* weights = work + kHeadWidth * kTile;
  __builtin_memset(numerator, 0, 4 * kHeadWidth * kTile);
  for (int start = 0; start < tokens; start += kTile) {
    const Head head{first + start / kTile * stride};
    const int keys = tokens - start < kTile ? tokens - start : kTile;
    const Head next{start + kTile < tokens ? head.q + stride : head.q};
    const auto to_weights = [&](int n, int t, Panel& panel) INLINED {
      weigh<global_exp>(panel, totals + t);
      store_operand<kFp8, true>(weights + t, kTile, n, panel);
    };
    gemm_span<true>(q, {0, kHeadRows}, Keys{head.k}, {0, keys}, FromZero{}, to_weights, next.k);
    gemm(weights, keys / kPack, Values{head.v}, kHeadWidth, From{numerator}, ToFloat{numerator});
  }
  invert(totals);
  for (int n = 0; n < kHeadWidth; n += kPanel) {
    for (int t = 0; t < kTile; t += kWidth) {
      Panel panel;
      UNROLL for (int j = 0; j < kPanel; ++j) panel[j] = From{numerator}(n + j, t);
      store_scaled<kFp8>(out, n, t, panel, totals);
    }
  }
}

}  // namespace
}  // namespace relume
