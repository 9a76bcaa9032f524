// From the network's predictions to gates, filter shapes, features and the learned residual.
#pragma once

#include "planes.h"
#include "tile.h"

namespace relume::upscaler {
namespace {

// The limit keeps products of gates and filter weights clear of subnormal numbers, which are slow.
INLINE F exponential(F v) { return exp2<true>(limit(v, 20) * kLog2E); }
INLINE F sigmoid(F v) { return 1 / (1 + exponential(-v)); }
INLINE F tanh(F v) { return 2 * sigmoid(2 * v) - 1; }

// The kWidth pixels from (x, y), whose predictions are in rows of a tile.
INLINE void interpret(const Frame& frame, int x, int y, const float* predictions) {
  const auto v = [=](int n) INLINED { return load(predictions + n * kTile); };
  const auto put = [&](int plane, F value)
                       INLINED { store(row_of(frame.samples, y, plane) + x, value); };
  constexpr int kGates[] = {0, 1, 10, 17};
  _Pragma("GCC unroll 1") for (int i = 0; i < 4; ++i) {
    put(kGateNew + i, sigmoid(v(kGates[i])));
    float* feature = row_of(frame.now.carried, y, kFeatures + i) + x;
    store(feature, lerp(load(feature), tanh(v(2 + i)), sigmoid(v(6 + i))));
  }
  const F most = max(max(v(11), v(12)), v(13));
  F odds[3];
  UNROLL for (int i = 0; i < 3; ++i) odds[i] = exponential(v(11 + i) - most);
  const F factor = 1 / (odds[0] + odds[1] + odds[2]);
  UNROLL for (int i = 0; i < 3; ++i) put(kShares + i, odds[i] * factor);
  const F a = 8 * sigmoid(v(14)), b = 8 * sigmoid(v(15));
  put(kShape, -0.5f * kLog2E * a * a);
  put(kShape + 1, -0.5f * kLog2E * b * b);
  put(kShape + 2, -kLog2E * a * b * tanh(0.078633f * v(16)));
}

// Fills the first 87 rows of the residual's inputs for `count` pixels from (x, y).
inline void gather_detail(const Planes& samples, int x, int y, int count, float* rows) {
  const auto add = [&](int dy, int dx, int first, bool contrast) INLINED {
    for (int c = 0; c < 3; ++c, rows += kTile) {
      const float* there = row_of(samples, y + dy, first + c) + x + dx;
      const float* here = row_of(samples, y, first + c) + x;
      UNROLL for (int t = 0; t < kTile; t += kWidth) {
        const int from = t < count ? t : 0;
        store(rows + t, contrast ? load(there + from) - load(here + from) : load(there + from));
      }
    }
  };
  for (int dy = -2; dy <= 2; ++dy) {
    const int reach = dy == -2 || dy == 2 ? 1 : 2;
    for (int dx = -reach; dx <= reach; ++dx) {
      if (dx || dy) add(dy, dx, kColour, true);
    }
  }
  for (int i = 0; i < 9; ++i) add(i / 3 - 1, i % 3 - 1, kNews, false);
}

// Draws each of `count` pixels from (x, y) as 3x3. Their predictions are in scratch.sum.
inline void draw_detail(const Frame& frame, const Detail& detail, int x, int y, int count,
                        const Scratch& scratch) {
  constexpr int kCodes = 9, kFirstCode = 18, kLast = kDetailInputs + kDetailWidth;
  constexpr Span kAll{0, kDetailWidth};
  float* drawn = scratch.sum;
  gather_detail(frame.samples, x, y, count, scratch.x);
  __builtin_memcpy(scratch.x + (kDetailInputs - kCodes) * kTile, scratch.sum + kFirstCode * kTile,
                   kCodes * kTile * sizeof(float));
  to_operands(scratch.x, kDetailInputs);
  activate(scratch.x, kDetailInputs, detail.first, kAll, scratch.work);
  activate(scratch.work, kDetailWidth, detail.second, kAll,
           scratch.x + kDetailInputs / kPack * kTile);
  fill(detail.last.bias, kDetailOutputs, drawn);
  accumulate(scratch.x, kLast, matrix(detail.last.weights, kLast), kDetailOutputs, drawn);
  for (int c = 0; c < 3; ++c) {
    const float* colour = row_of(frame.samples, y, kColour + c) + x;
    for (int row = 0; row < kDetailScale; ++row, drawn += kDetailScale * kTile) {
      for (int t = 0; t < count; t += kWidth) {
        UNROLL for (int i = 0; i < kDetailScale; ++i) {
          store(drawn + i * kTile + t, From{drawn}(i, t) + load(colour + t));
        }
      }
      interleave(drawn, kTile, count,
                 row_of(frame.detail, kDetailScale * y + row, c) + kDetailScale * x);
    }
  }
}

inline void run_head(const Frame& frame, const Detail& detail, int y, Unit* memory) {
  [[maybe_unused]] const MatrixRegisters registers;
  const Scratch scratch(memory);
  const int width = frame.samples.width;
  for (int x = 0; x < width; x += kTile) {
    const int count = width - x < kTile ? width - x : kTile;
    Places places;
    for (int t = 0; t < kTile; ++t)
      places[t] = token(frame.predictions, x + clamp(t, 0, count - 1), y);
    gather(places, kPredictions, scratch.sum);
    for (int t = 0; t < count; t += kWidth) interpret(frame, x + t, y, scratch.sum + t);
    if (frame.detail.data) draw_detail(frame, detail, x, y, count, scratch);
  }
  repeat_edges(frame.samples, y, kShares, kCentreMotion - kShares);
  repeat_edges(frame.now.carried, y, 0, kCarriedPlanes);
  for (int row = 0; row < kDetailScale && frame.detail.data; ++row) {
    repeat_edges(frame.detail, kDetailScale * y + row, 0, 3);
  }
}

}  // namespace
}  // namespace relume::upscaler
