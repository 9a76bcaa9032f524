// From the caller's frame and the state to the network's inputs, a row at a time.
#pragma once

#include "planes.h"
#include "tile.h"

namespace relume::upscaler {
namespace {

constexpr float kMostColour = 32752;
constexpr float kMostMotion = 0x1p24f;  // beyond any frame, with a square that FP32 holds

// Copies a row of the caller's pixels into planes. What is not finite becomes 0.
template <int kChannels>
[[gnu::noinline]] void separate(const float* __restrict from, const Planes& planes, int y) {
  float* __restrict to = row_of(planes, y, 0);
  const Index width = planes.width, stride = planes.stride;
  for (Index x = 0; x < width; ++x) {
    UNROLL for (int c = 0; c < kChannels; ++c) {
      const float v = from[kChannels * x + c];
      to[c * stride + x] = __builtin_fabsf(v) < __builtin_inff() ? v : 0;
    }
  }
  for (int c = 0; c < kChannels; ++c, to += stride) {  // so that no lane holds stale values
    to[-1] = to[0];
    store(to + width, splat(to[width - 1]));
  }
}

inline float brightness(const float* pixels, int width, float* scratch) {
  const Planes colour = take_planes(scratch, width, 1, 3);
  separate<3>(pixels, colour, 0);
  for (int c = 0; c < 3; ++c) store(row_of(colour, 0, c) + width, F{});
  F sums{};
  for (int x = 0; x < width; x += kWidth) {
    const auto part = [&](int c) INLINED { return load(row_of(colour, 0, c) + x) * 0.25f; };
    sums += clamp(part(0) + 2 * part(1) + part(2), 0, 10000);
  }
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += sums[i];
  return sum;
}

struct Motion {
  F x, y;
};

// The motion at the farthest neighbour, the centre and the nearest neighbour.
struct Candidates {
  Motion far, centre, near;

  // The planes hold the rows above, at and below the pixels.
  INLINE Candidates(const Frame& frame, const Planes& motion, const Planes& depth, int x) {
    const auto at = [&](int row, int column) INLINED {
      return Motion{limit(load(row_of(motion, row, 0) + column), kMostMotion),
                    limit(load(row_of(motion, row, 1) + column), kMostMotion)};
    };
    far = centre = near = frame.motion ? at(1, x) : Motion{};
    if (!frame.motion || !frame.depth) return;
    F farthest = load(row_of(depth, 1, 0) + x), nearest = farthest;
    _Pragma("GCC unroll 1") for (int i = 0; i < 9; ++i) {
      const F there = load(row_of(depth, i / 3, 0) + x + i % 3 - 1);
      const Motion moved = at(i / 3, x + i % 3 - 1);
      const I farther = there > farthest, nearer = there < nearest;
      far = {select(farther, moved.x, far.x), select(farther, moved.y, far.y)};
      near = {select(nearer, moved.x, near.x), select(nearer, moved.y, near.y)};
      farthest = max(farthest, there), nearest = min(nearest, there);
    }
  }
};

// What the last frame showed at a place of the render image, less the colour. The network's first
// matrix is packed to take this difference, which BF16 holds far better than its two terms.
[[gnu::noinline]] void history_difference(const Frame& frame, F x, F y, const F* colour,
                                          F* result) {
  const Planes &render = frame.samples, &canvas = frame.now.history;
  const I valid = inside(x, y, render);
  F warped[3] = {};
  look_up<Bilinear, 3>(frame.old.reduced, x * (0.5f * canvas.width / render.width),
                       y * (0.5f * canvas.height / render.height), valid, warped);
  UNROLL for (int c = 0; c < 3; ++c) {
    const F light = expand(warped[c], frame.hdr) * (frame.now.exposure / frame.old.exposure);
    result[c] = select(valid, compress(light, frame.hdr) - colour[c], F{});
  }
}

// The warped features, and how much the motion has changed.
INLINE void carry_over(const Frame& frame, F x, F y, Motion far, F* result) {
  F old[kCarriedPlanes] = {};
  look_up<Bilinear, kCarriedPlanes>(frame.old.carried, x + frame.old.jitter_x,
                                    y + frame.old.jitter_y, ~I{}, old);
  const I valid = inside(x, y, frame.samples);
  UNROLL for (int c = 0; c < 4; ++c) result[c] = select(valid, old[kFeatures + c], F{});
  const F dx = far.x - old[kFarMotion], dy = far.y - old[kFarMotion + 1];
  result[4] = 0.22357f * ln(1 + 9.0451f * 540 / frame.samples.height * sqrt(dx * dx + dy * dy));
}

inline void make_inputs(const Frame& frame, int y, float* scratch) {
  const Planes &samples = frame.samples, &carried = frame.now.carried;
  const int width = samples.width;
  const Planes colour = take_planes(scratch, width, 1, 3),
               motion = take_planes(scratch, width, 3, 2),
               depth = take_planes(scratch, width, 3, 1);
  separate<3>(frame.colour + 3 * Index(y) * width, colour, 0);
  for (int i = 0; i < 3 && frame.motion; ++i) {
    const Index first = Index(clamp(y - 1 + i, 0, samples.height - 1)) * width;
    if (frame.depth || i == 1) separate<2>(frame.motion + 2 * first, motion, i);
    if (frame.depth) separate<1>(frame.depth + first, depth, i);
  }
  for (int x = 0; x < width; x += kWidth) {
    const auto put = [&](const Planes& to, int plane, F v)
                         INLINED { store(row_of(to, y, plane) + x, v); };
    F inputs[kInputs] = {};
    F *differences = inputs + 3, *features = inputs + 15;
    for (int c = 0; c < 3; ++c) {
      const F light = limit(load(row_of(colour, 0, c) + x), kMostColour / frame.now.exposure);
      put(samples, kColour + c, inputs[c] = compress(light * frame.now.exposure, frame.hdr));
      put(samples, kFallback + c, compress(light * frame.old.exposure, frame.hdr));
    }
    const auto [far, centre, near] = Candidates(frame, motion, depth, x);
    if (!frame.reset) {
      const F px = centres(x, width), py = splat(y + 0.5f);
      const F u = px - frame.now.jitter_x, v = py - frame.now.jitter_y;
      history_difference(frame, u + centre.x, v + centre.y, inputs, differences + 3);
      if (frame.motion && frame.depth) {
        history_difference(frame, u + far.x, v + far.y, inputs, differences);
        history_difference(frame, u + near.x, v + near.y, inputs, differences + 6);
      } else {
        UNROLL for (int c = 0; c < 3; ++c) differences[c] = differences[6 + c] = differences[3 + c];
      }
      history_difference(frame, px + centre.x, py + centre.y, inputs, differences + 9);
      carry_over(frame, u + far.x, v + far.y, far, features);
    }
    UNROLL for (int c = 0; c < 3; ++c) put(samples, kNews + c, -differences[3 + c]);
    UNROLL for (int c = 0; c < 4; ++c) put(carried, kFeatures + c, features[c]);
    put(carried, kFarMotion, far.x), put(carried, kFarMotion + 1, far.y);
    put(samples, kCentreMotion, centre.x), put(samples, kCentreMotion + 1, centre.y);
    put(samples, kNearMotion, near.x), put(samples, kNearMotion + 1, near.y);
    float* places[kWidth];
    for (int i = 0; i < kWidth; ++i)
      places[i] = x + i < width ? token(frame.inputs, x + i, y) : nullptr;
    scatter(reinterpret_cast<const float*>(inputs), kWidth, kInputs, places, nullptr);
  }
  repeat_edges(samples, y, kColour, 3);
  repeat_edges(samples, y, kCentreMotion, kSamplePlanes - kCentreMotion);
}

}  // namespace
}  // namespace relume::upscaler
