// The input channels of one window, as FP32 rows: [pixel of the patch][channel][token].
#pragma once

#include "tile.h"

namespace relume {
namespace {

INLINE U permute(U v) { return (v ^ (v >> (4 + (v >> 28)))) * 0x108EF2D9u; }

// sqrt(-2 ln u) for u in (0, 1]
INLINE F radius(F u) { return sqrt(-2.f * ln(u)); }

// sin(2 pi turns)
INLINE F sine(F turns) {
  const F halves = 2.f * turns + 0x1.8p23f;
  const F a = (turns - 0.5f * (halves - 0x1.8p23f)) * 6.28318531f, a2 = a * a;
  F series = (-2.5052108e-8f * a2 + 2.7557319e-6f) * a2 - 1.9841270e-4f;
  series = ((series * a2 + 8.3333333e-3f) * a2 - 1.6666667e-1f) * a2 + 1.f;
  return F(U(a * series) ^ (U(halves) << 31));
}

INLINE void store_noise(float* rows, U x, U y, uint32_t counter) {
  U state = permute((x * 0x8DA6B343u) ^ (y * 0xD8163841u) ^ (counter * 0x9E3779B9u ^ 0x243F6A88u));
  state ^= state >> 22;
  F u[4];
  UNROLL for (F& draw : u) {
    state = state * 0x2C9277B5u + 0xAC564B05u;
    const U z = permute(state);
    draw = __builtin_convertvector(I(((z >> 8) ^ (z >> 30)) + 1), F) * 0x1p-24f;
  }
  const F first = radius(u[0]);
  store(rows, round_half(first * sine(u[1] - 0.75f)));
  store(rows + kTile, round_half(first * sine(u[1])));
  store(rows + 2 * kTile, round_half(radius(u[2]) * sine(u[3] - 0.75f)));
}

INLINE F centre(F colour) { return round_half(round_half(round_half(colour) - 0.5f) * 0.125f); }

INLINE int mirror(int position, int length) {
  const int reflected = 2 * length - 2 - position;
  return position < length ? position : reflected > 0 ? reflected : 0;
}

INLINE F blend_masks(MaskBlend mode, F automatic, F painted) {
  if (mode == MaskBlend::mean) return (automatic + painted) * 0.5f;
  if (mode == MaskBlend::least) return min(automatic, painted);
  return mode == MaskBlend::greatest ? max(automatic, painted) : automatic;
}

// Makes one pixel's input for the 16 tokens of a quad; its first token has that pixel at (x, y).
inline void make_input(const Frame& frame, int x, int y, int patch, float* rows) {
  // The frame's values are gathered into their own rows; the confidence borrows the last.
  const auto row = [rows](int channel) { return rows + channel * kTile; };
  for (int t = 0; t < kQuad; ++t) {
    const Index pixel = Index(mirror(y + t / 4 * patch, frame.height)) * frame.width +
                        mirror(x + t % 4 * patch, frame.width);
    for (int c = 0; c < 3; ++c) {
      row(4 + c)[t] = frame.colour[3 * pixel + c];
      if (frame.history) row(7 + c)[t] = frame.history[3 * pixel + c];
    }
    if (frame.confidence) row(15)[t] = frame.confidence[pixel];
    if (frame.mask) row(11)[t] = frame.mask[3 * pixel + 1], row(12)[t] = frame.mask[3 * pixel + 2];
  }
  for (int t = 0; t < kQuad; t += kWidth) {
    U token;
    UNROLL for (int i = 0; i < kWidth; ++i) token[i] = t + i;
    store_noise(rows + t, token % 4 * patch + x, token / 4 * patch + y, frame.counter);
    for (int c = 0; c < 3; ++c) {
      const F colour = centre(load(row(4 + c) + t));
      F history = frame.history ? centre(load(row(7 + c) + t)) : colour;
      if (frame.confidence) history = round_half(colour + load(row(15) + t) * (history - colour));
      store(row(4 + c) + t, colour);
      store(row(7 + c) + t, history);
    }
    const auto masked = [&](int channel, float strength) {
      return (frame.mask ? load(row(channel) + t) : splat(1)) * strength;
    };
    const F structure = masked(12, frame.structure);
    const auto found = [&](float strength) {  // what the automatic mask's channels hold
      if (!frame.auto_mask) return splat(-1);
      return round_half(blend_masks(frame.mask_blend, splat(strength), structure));
    };
    store(row(3) + t, splat(1));
    store(row(10) + t, splat(frame.style / 128.f));
    store(row(11) + t, round_half(masked(11, frame.tone)));
    store(row(12) + t, frame.auto_mask ? splat(1) : round_half(structure));
    store(row(13) + t, found(frame.skin));
    store(row(14) + t, found(frame.structure));
    store(row(15) + t, F{});
  }
}

// The same from ready-made input, where `first` is the first token's pixel.
inline void transpose_input(const float* first, Index padded_width, int patch, float* rows) {
  for (int t = 0; t < kQuad; t += kWidth) {
    for (int channel = 0; channel < kInputChannels; channel += kWidth) {
      F v[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) {
        v[i] =
            load(first + ((t + i) / 4 * padded_width + i % 4) * patch * kInputChannels + channel);
      }
      transpose(v);
      UNROLL for (int i = 0; i < kWidth; ++i) store(rows + (channel + i) * kTile + t, v[i]);
    }
  }
}

inline void window_input(const Job& job, const Tile& tile, float* input) {
  const int patch = job.block->patch;
  const Index padded_width = Index(job.level.columns) * 4 * patch;
  for (int q = 0; q < 4; ++q) {
    for (int pixel = 0; pixel < patch * patch; ++pixel) {
      float* rows = input + pixel * kInputChannels * kTile + q * kQuad;
      const int x = tile.x[q] * 4 * patch + pixel % patch,
                y = tile.y[q] * 4 * patch + pixel / patch;
      if (!tile.inside[q]) {
        for (int channel = 0; channel < kInputChannels; ++channel)
          __builtin_memset(rows + channel * kTile, 0, 4 * kQuad);
      } else if (job.frame) {
        make_input(*job.frame, x, y, patch, rows);
      } else {
        transpose_input(job.input + (y * padded_width + x) * kInputChannels, padded_width, patch,
                        rows);
      }
    }
  }
}

}  // namespace
}  // namespace relume
