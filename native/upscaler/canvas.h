// Rows of the canvas: the anisotropic Gaussian filter, the warped history, and their blend.
#pragma once

#include "planes.h"

namespace relume::upscaler {
namespace {

constexpr int kTogether = 3;  // canvas rows that can share their taps, as all do at 2x

// The render pixels around kWidth canvas columns, for the canvas rows whose middle tap is in one
// render row. The canvas is the finer of the two, so one vector holds a tap of every column.
class Surroundings {
 public:
  INLINE Surroundings(const Frame& frame, int x, int row)
      : fraction_(load(frame.across.fraction + x)), row_(row) {
    __builtin_memcpy(&middle_, frame.across.middle + x, sizeof middle_);
    __builtin_memcpy(&under_, frame.across.under + x, sizeof under_);
    const Index stride = frame.samples.stride;
    const I offset = middle_ - middle_[0];
    _Pragma("GCC unroll 1") for (int i = 0; i < 3; ++i) {
      const float* from = row_of(frame.samples, row + i - 1, 0) + middle_[0];
      UNROLL for (int plane = 0; plane < kCentreMotion; ++plane, from += stride) {
        UNROLL for (int j = 0; j < 3; ++j) taps_[i][j][plane] = pick(from + j - 1, offset);
      }
      UNROLL for (int axis = 0; axis < 2; ++axis, from += stride) {
        motion_[i][axis] = lerp(pick(from, offset), pick(from + 1, offset), fraction_);
      }
    }
  }

  // `down` is a canvas row's distance from the centre of the middle taps.
  INLINE F x() const { return __builtin_convertvector(middle_, F) + 0.5f + fraction_; }
  INLINE F y(float down) const { return splat(row_ + 0.5f + down); }
  INLINE F centre_motion(int axis, float down) const {
    return lerp(motion_[1][axis], motion_[2][axis], splat(down));
  }

  INLINE F under(const Planes& planes, int row, int plane) const {
    return pick(row_of(planes, row, plane) + under_[0], under_ - under_[0]);
  }

  // Resamples the planes before kShape, and returns the sum of the weights.
  INLINE F gaussian(float down, F (&result)[kShape]) const {
    F total{};
    UNROLL for (F& v : result) v = F{};
    _Pragma("GCC unroll 1") for (int i = 0; i < 3; ++i) {
      const F dy = splat(i - 1 - down);
      UNROLL for (int j = 0; j < 3; ++j) {
        const F *tap = taps_[i][j], dx = float(j - 1) - fraction_;
        const F power =
            (tap[kShape] * dx + tap[kShape + 2] * dy) * dx + tap[kShape + 1] * (dy * dy);
        const F weight = exp2<true>(max(power, splat(-70)));  // the nearest tap has at least -47
        total += weight;
        UNROLL for (int plane = 0; plane < kShape; ++plane) result[plane] += weight * tap[plane];
      }
    }
    const F factor = 1 / total;
    UNROLL for (F& v : result) v *= factor;
    return total;
  }

 private:
  F taps_[3][3][kCentreMotion], motion_[3][2];
  F fraction_;
  I middle_, under_;
  int row_;
};

// kWidth canvas pixels of row y, on their way through the steps below.
struct Spot {
  int y;
  F values[kShape], closeness;
  F first[2], second[2], share;  // the two places in the history, and the weight of the second
  F warped[3];
};

INLINE void filter(const Frame& frame, const Surroundings& around, Spot& spot) {
  F values[kShape];
  spot.closeness = around.gaussian(frame.down.fraction[spot.y], values);
  UNROLL for (int plane = 0; plane < kShape; ++plane) spot.values[plane] = values[plane];
}

INLINE void add_detail(const Frame& frame, const Surroundings& around, Spot& spot) {
  F detail[3] = {}, *colour = spot.values + kColour;
  look_up<Bilinear, 3>(frame.detail, kDetailScale * around.x(),
                       kDetailScale * around.y(frame.down.fraction[spot.y]), ~I{}, detail);
  UNROLL for (int c = 0; c < 3; ++c) colour[c] =
      lerp(colour[c], detail[c], spot.values[kGateDetail]);
}

// Follows the two candidates with the greatest shares.
INLINE void follow(const Frame& frame, const Surroundings& around, F x, Spot& spot) {
  const Planes &samples = frame.samples, &canvas = frame.now.history;
  const F far = spot.values[kShares], centre = spot.values[kShares + 1],
          near = spot.values[kShares + 2];
  const I without_near = (near <= far) & (near <= centre),
          without_far = ~without_near & (far < centre);
  const F one = clamp(1.1f * select(without_far, centre, far) - 0.05f, 0, 1);
  const F other = clamp(1.1f * select(without_near, centre, near) - 0.05f, 0, 1);
  const F share = other / (one + other);
  const I only_second = 1 - share < 1.f / 255;
  spot.share = select(share >= 1.f / 255, share, F{});

  const int row = frame.down.under[spot.y];
  const F place[] = {x, splat(spot.y + 0.5f)};
  const float scale[] = {float(canvas.width) / samples.width,
                         float(canvas.height) / samples.height};
  UNROLL for (int i = 0; i < 2; ++i) {
    const F middle = around.centre_motion(i, frame.down.fraction[spot.y]);
    const F first =
        select(without_far, middle, around.under(frame.now.carried, row, kFarMotion + i));
    const F second = select(without_near, middle, around.under(samples, row, kNearMotion + i));
    spot.first[i] = place[i] + scale[i] * select(only_second, second, first);
    spot.second[i] = place[i] + scale[i] * second;
  }
}

// The history at a place, in the lanes that are `wanted`.
[[gnu::noinline]] void fetch(const Frame& frame, const Surroundings& around, int y, const F* place,
                             I wanted, F* result) {
  const I valid = frame.reset ? I{} : inside(place[0], place[1], frame.old.history);
  F warped[3] = {};
  if (lane_bits(~valid)) {
    UNROLL for (int c = 0; c < 3; ++c) warped[c] =
        around.under(frame.samples, frame.down.under[y], kFallback + c);
  }
  look_up<CatmullRom, 3>(frame.old.history, place[0], place[1], valid & wanted, warped);
  UNROLL for (int c = 0; c < 3; ++c) result[c] = warped[c];
}

INLINE void warp(const Frame& frame, const Surroundings& around, Spot& spot) {
  const I mixed =
      (spot.share > 0) & ((spot.first[0] != spot.second[0]) | (spot.first[1] != spot.second[1]));
  fetch(frame, around, spot.y, spot.first, ~I{}, spot.warped);
  if (!lane_bits(mixed)) return;
  F more[3];
  fetch(frame, around, spot.y, spot.second, mixed, more);
  UNROLL for (int c = 0; c < 3; ++c) {
    spot.warped[c] = select(mixed, lerp(spot.warped[c], more[c], spot.share), spot.warped[c]);
  }
}

// Planes in scratch memory hold an image's last few rows.
INLINE float* recent_row(const Planes& planes, int y, int plane) {
  return row_of(planes, y % planes.height, plane);
}

INLINE void blend(const Frame& frame, const Spot& spot, float* kept, float* shown, Index stride) {
  const bool hdr = frame.hdr;
  const float change = frame.now.exposure / frame.old.exposure;
  const F alpha = min(2.75301f * spot.closeness * spot.values[kGateNew], splat(1));
  UNROLL for (int c = 0; c < 3; ++c) {
    const F fresh = expand(spot.values[kColour + c], hdr),
            old = change * expand(spot.warped[c], hdr);
    const auto through = [&](int gate) INLINED {
      const F light = lerp(old, fresh, lerp(alpha, splat(1), spot.values[gate]));
      return select(finite(light), light, fresh);
    };
    const F keep = through(kGateKeep);
    // A history that fades to black would pass through subnormal numbers, which are slow.
    store(kept + c * stride, select(abs(keep) > 1e-20f, keep, F{}));
    store(shown + c * stride, clamp(compress(through(kGateShow), hdr), 0, hdr ? 2.45f : 1));
  }
}

// Makes up to kTogether rows with the same middle taps. `kept` is light, and `shown` is compressed.
// Each step takes all the rows, so that their long chains of dependent operations overlap.
inline void blend_rows(const Frame& frame, Span rows, const Planes& kept, const Planes& shown) {
  Spot spots[kTogether];
  float *to_keep[kTogether], *to_show[kTogether];
  const auto each = [&](auto step) INLINED {
    _Pragma("GCC unroll 1") for (int i = 0; i < rows.count; ++i) step(i);
  };
  each([&](int i) INLINED {
    const int y = spots[i].y = rows.first + i;
    to_keep[i] = recent_row(kept, y, 0), to_show[i] = recent_row(shown, y, 0);
  });
  for (int x = 0; x < kept.width; x += kWidth) {
    const Surroundings around(frame, x, frame.down.middle[rows.first]);
    each([&](int i) INLINED { filter(frame, around, spots[i]); });
    each([&](int i) INLINED { follow(frame, around, centres(x, kept.width), spots[i]); });
    if (frame.detail.data) each([&](int i) INLINED { add_detail(frame, around, spots[i]); });
    each([&](int i) INLINED { warp(frame, around, spots[i]); });
    each([&](int i)
             INLINED { blend(frame, spots[i], to_keep[i] + x, to_show[i] + x, kept.stride); });
  }
}

}  // namespace
}  // namespace relume::upscaler
