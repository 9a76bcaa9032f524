// One row of the canvas: the anisotropic Gaussian filter, the warped history, and their blend.
#pragma once

#include "inputs.h"

namespace relume::upscaler {
namespace {

// A vector of `Lines`, from pixel i.
struct Line {
  F fraction;
  I middle, under;

  INLINE Line(const Lines& lines, int i) : fraction(load(lines.fraction + i)) {
    __builtin_memcpy(&middle, lines.middle + i, sizeof middle);
    __builtin_memcpy(&under, lines.under + i, sizeof under);
  }
  INLINE F position() const { return __builtin_convertvector(middle, F) + 0.5f + fraction; }
};

// kWidth canvas pixels. The canvas is finer than the render image, so one vector holds their taps.
struct Spot {
  const Line &across, &down;

  INLINE F tap(const Planes& planes, int plane, int dy, int dx) const {
    const float* row = row_of(planes, down.middle[0] + dy, plane);
    return pick(row + across.middle[0] + dx, across.middle - across.middle[0]);
  }
  INLINE F under(const Planes& planes, int plane) const {
    return pick(row_of(planes, down.under[0], plane) + across.under[0],
                across.under - across.under[0]);
  }
  INLINE F between(const Planes& planes, int plane) const {
    return Bilinear{across.fraction, down.fraction}.apply(
        [&](int dy, int dx) INLINED { return tap(planes, plane, dy, dx); },
        [](F w) INLINED { return w; });
  }
};

// Resamples the planes before kShape, and returns the sum of the weights.
INLINE F gaussian(const Planes& samples, const Spot& spot, F (&result)[kShape]) {
  F total{};
  UNROLL for (F& v : result) v = F{};
  _Pragma("GCC unroll 1") for (int i = -1; i <= 1; ++i) {
    const F dy = float(i) - spot.down.fraction;
    UNROLL for (int j = -1; j <= 1; ++j) {
      const auto tap = [&](int plane) INLINED { return spot.tap(samples, plane, i, j); };
      const F dx = float(j) - spot.across.fraction;
      const F power = (tap(kShape) * dx + tap(kShape + 2) * dy) * dx + tap(kShape + 1) * (dy * dy);
      const F weight = exp2<true>(max(power, splat(-70)));  // the nearest tap has at least -47
      total += weight;
      UNROLL for (int plane = 0; plane < kShape; ++plane) result[plane] += weight * tap(plane);
    }
  }
  const F factor = 1 / total;
  UNROLL for (F& v : result) v *= factor;
  return total;
}

// The history at (x, y) in the lanes that are `wanted`.
[[gnu::noinline]] void fetch(const Frame& frame, const Spot& spot, F x, F y, I wanted, F* result) {
  const I valid = frame.reset ? I{} : inside(x, y, frame.old.history);
  UNROLL for (int c = 0; c < 3; ++c) result[c] = spot.under(frame.samples, kFallback + c);
  look_up<CatmullRom, 3>(frame.old.history, 0, x, y, valid & wanted, result);
}

// The history of the pixels centred at (x, y), under the two candidates with the greatest shares.
INLINE void warp_history(const Frame& frame, const Spot& spot, F x, F y, const F* shares,
                         F* result) {
  const Planes &samples = frame.samples, &canvas = frame.now.history;
  const F far = shares[0], centre = shares[1], near = shares[2];
  const I without_near = (near <= far) & (near <= centre),
          without_far = ~without_near & (far < centre);
  const F one = clamp(1.1f * select(without_far, centre, far) - 0.05f, 0, 1);
  const F other = clamp(1.1f * select(without_near, centre, near) - 0.05f, 0, 1);
  F share = other / (one + other);
  share = select(1 - share >= 1.f / 255, select(share >= 1.f / 255, share, F{}), splat(1));

  F first[2] = {x, y}, second[2] = {x, y};
  const float scales[] = {float(canvas.width) / samples.width,
                          float(canvas.height) / samples.height};
  UNROLL for (int i = 0; i < 2; ++i) {
    const F middle = spot.between(samples, kCentreMotion + i);
    first[i] +=
        scales[i] * select(without_far, middle, spot.under(frame.now.carried, kFarMotion + i));
    second[i] += scales[i] * select(without_near, middle, spot.under(samples, kNearMotion + i));
    first[i] = select(share == 1, second[i], first[i]);
  }
  fetch(frame, spot, first[0], first[1], ~I{}, result);
  const I mixed = (share > 0) & ((first[0] != second[0]) | (first[1] != second[1]));
  if (!lane_bits(mixed)) return;
  F more[3];
  fetch(frame, spot, second[0], second[1], mixed, more);
  UNROLL for (int c = 0; c < 3; ++c) result[c] =
      select(mixed, lerp(result[c], more[c], share), result[c]);
}

// Makes canvas row y. `shown` is compressed and clipped; `kept` is light, in its row y % 2.
inline void blend_row(const Frame& frame, int y, const Planes& kept, const Planes& shown) {
  const Planes &samples = frame.samples, &canvas = frame.now.history;
  const F py = splat(y + 0.5f);
  Line down(frame.down, y);
  down.fraction = splat(down.fraction[0]), down.middle = I{} + down.middle[0];
  const float change = frame.now.exposure / frame.old.exposure;
  const bool hdr = frame.hdr;
  for (int x = 0; x < canvas.width; x += kWidth) {
    const F px = centres(x, canvas.width);
    const Line across(frame.across, x);
    const Spot spot{across, down};
    F values[kShape], past[3];
    const F closeness = gaussian(samples, spot, values);
    if (frame.detail.data) {
      F detail[3] = {};
      look_up<Bilinear, 3>(frame.detail, 0, kDetailScale * across.position(),
                           kDetailScale * down.position(), ~I{}, detail);
      UNROLL for (int c = 0; c < 3; ++c) {
        values[kColour + c] = lerp(values[kColour + c], detail[c], values[kGateDetail]);
      }
    }
    warp_history(frame, spot, px, py, values + kShares, past);
    const F alpha = min(2.75301f * closeness * values[kGateNew], splat(1));
    UNROLL for (int c = 0; c < 3; ++c) {
      const F fresh = expand(values[kColour + c], hdr), old = change * expand(past[c], hdr);
      const auto blend = [&](int gate) INLINED {
        const F light = lerp(old, fresh, lerp(alpha, splat(1), values[gate]));
        return select(finite(light), light, fresh);
      };
      const F keep = blend(kGateKeep);
      // A history that fades to black would pass through subnormal numbers, which are slow.
      store(row_of(kept, y % 2, c) + x, select(abs(keep) > 1e-20f, keep, F{}));
      store(row_of(shown, 0, c) + x, clamp(compress(blend(kGateShow), hdr), 0, hdr ? 2.45f : 1));
    }
  }
}

}  // namespace
}  // namespace relume::upscaler
