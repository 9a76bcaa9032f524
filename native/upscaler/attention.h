// The two GEMMs of attention, in which each window of a tile has weights of its own.
#pragma once

#include "../common/gemm.h"

namespace relume::upscaler {
namespace {

constexpr int kHeadRows = kHeadWidth / kPack;

#if defined(RELUME_AMX)
// One square of outputs for each window. weights(q) are window q's. Sums start from `first`, if
// any.
template <class Weights>
INLINE void window_squares(const Unit* x, Weights weights, Index stride, const float* first,
                           float* sums) {
  const auto each = [](auto visit) INLINED {
    visit.template operator()<0>(), visit.template operator()<1>();
    visit.template operator()<2>(), visit.template operator()<3>();
  };
  each([&]<int kQ>() INLINED {
    first ? load_square<kQ>(first, kQuad) : clear_square<kQ>();
    load_square<4 + kQ % 2>(weights(kQ), stride);
    load_square<6 + kQ % 2>(x + kQ * kQuad, kTile);
    multiply_squares<kQ, 4 + kQ % 2, 6 + kQ % 2>();
  });
  each([&]<int kQ>() INLINED { store_square<kQ>(sums + kQ * kQuad, kTile); });
}

template <class Finish>
INLINE void score_windows(const Unit* queries, const float* position_bias, Finish finish) {
  alignas(64) float keys[kTile * kSquare], sums[kQuad * kTile];
  tokens_as_outputs(queries, keys);
  window_squares(
      queries, [&](int q) { return keys + q * kQuad * kSquare; }, kSquare, position_bias, sums);
  finish_rows(sums, {0, kQuad}, finish);
}

// A square's rows span the keys of two windows, so the other window's get weights of zero.
template <class Finish>
INLINE void mix_windows(const Unit* weights, const Unit* values, Finish finish) {
  constexpr int kRows = kQuad / kPack, kStride = kTile / kPack;
  alignas(64) float padded[kSquare * kTile], sums[kHeadWidth * kTile];
  UNROLL for (int k = 0; k < kSquare; ++k) {
    UNROLL for (int q = 0; q < 4; ++q) {
      const bool own = k / kRows == q % 2;
      store(padded + k * kTile + q * kQuad,
            own ? load(weights + k % kRows * kTile + q * kQuad) : F{});
    }
  }
  for (int n = 0; n < kHeadWidth; n += kSquare) {
    window_squares(
        padded, [&](int q) { return values + n * kStride + q / 2 * kSquare; }, kStride, nullptr,
        sums + n * kTile);
  }
  finish_rows(sums, {0, kHeadWidth}, finish);
}
#else
// `gemm_span` for one window, whose own tokens are in `w`. It takes several panels at once where a
// window is too few vectors to hide the latency of their sums.
template <class Layout, class Start, class Finish>
INLINE void window_gemm(const Unit* x, int rows, Layout w, int outputs, Start start,
                        Finish finish) {
  constexpr int kVectors = kQuad / kWidth, kPanels = kWidth == 16 ? 4 : 1;
  for (int n = 0; n < outputs; n += kPanels * kPanel) {
    Panel sums[kPanels][kVectors];
    const auto each = [&](auto visit) INLINED {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        UNROLL for (int m = 0; m < kVectors; ++m) visit(n + p * kPanel, m * kWidth, sums[p][m]);
      }
    };
    each([&](int first, int t, Panel& panel)
             INLINED { UNROLL for (int j = 0; j < kPanel; ++j) panel[j] = start(first + j, t); });
    _Pragma("GCC unroll 1") for (int k = 0; k < rows; ++k) {
      UNROLL for (int p = 0; p < kPanels; ++p) add_row<true>(sums[p], x, w, n + p * kPanel, k);
    }
    each(finish);
  }
}

// Calls finish(key, t, panel) with the scores of token t against its window's tokens.
template <class Finish>
INLINE void score_windows(const Unit* queries, const float* position_bias, Finish finish) {
  for (int quad = 0; quad < kTile; quad += kQuad) {
    window_gemm(
        queries + quad, kHeadRows, Keys{queries + quad}, kQuad,
        [=](int n, int t) INLINED { return load(position_bias + n * kQuad + t); },
        [&](int n, int t, Panel& panel) INLINED { finish(n, quad + t, panel); });
  }
}

// Calls finish(channel, t, panel) with the weighted sum of the values in token t's window.
template <class Finish>
INLINE void mix_windows(const Unit* weights, const Unit* values, Finish finish) {
  for (int quad = 0; quad < kTile; quad += kQuad) {
    window_gemm(weights + quad, kQuad / kPack, Values{values + quad / kPack}, kHeadWidth,
                FromZero{},
                [&](int n, int t, Panel& panel) INLINED { finish(n, quad + t, panel); });
  }
}
#endif

}  // namespace
}  // namespace relume::upscaler
