// Reading and writing planar images, with pixels of a row along the lanes.
#pragma once

#include "../common/resample.h"
#include "contract.h"

namespace relume::upscaler {
namespace {

INLINE int clamp(int v, int low, int high) { return v < low ? low : v < high ? v : high; }
INLINE F clamp(F v, float low, float high) {  // NaN becomes `low`
  return min(max(v, splat(low)), splat(high));
}
INLINE F lerp(F from, F to, F share) { return from + share * (to - from); }
INLINE I finite(F v) { return abs(v) < __builtin_inff(); }

INLINE float* row_of(const Planes& planes, int y, int plane) {
  return planes.data +
         (Index(clamp(y, 0, planes.height - 1)) * planes.count + plane) * planes.stride;
}

// Lays planes out in scratch memory, and moves `memory` past them.
INLINE Planes take_planes(float*& memory, int width, int height, int count) {
  const Planes planes{memory + kMargin, width, height, count, stride_for(width)};
  memory += planes.stride * height * count;
  return planes;
}

// Repeats the ends of a finished row in `count` planes.
inline void repeat_edges(const Planes& planes, int y, int first, int count) {
  for (int plane = first; plane < first + count; ++plane) {
    float* row = row_of(planes, y, plane);
    for (int i = 0; i < kEdge; ++i)
      row[-1 - i] = row[0], row[planes.width + i] = row[planes.width - 1];
  }
}

// The centres of kWidth pixels from x. Lanes past the row's end repeat its last pixel.
INLINE F centres(int x, int width) {
  F lanes;
  UNROLL for (int i = 0; i < kWidth; ++i) lanes[i] = i + 0.5f;
  return min(lanes + float(x), splat(width - 0.5f));
}

INLINE I inside(F x, F y, const Planes& planes) {
  return (x >= 0) & (x <= float(planes.width)) & (y >= 0) & (y <= float(planes.height));
}

// Weaves three rows, `stride` apart, into one.
[[gnu::noinline]] void interleave(const float* __restrict from, Index stride, int count,
                                  float* __restrict to) {
  for (Index x = 0; x < count; ++x) {
    UNROLL for (int c = 0; c < 3; ++c) to[3 * x + c] = from[c * stride + x];
  }
}

// Filters kCount planes at (x, y), into the lanes of `result` that are `wanted`. Lanes whose taps
// lie close together in one row share their loads, so that smooth motion takes one or two turns.
template <class Filter, int kCount>
INLINE void look_up(const Planes& planes, F x, F y, I wanted, F* result) {
  constexpr int kSide = Filter::kSide, kBefore = kSide / 2 - 1, kAhead = 48;
  x = clamp(x - 0.5f, -1, planes.width - 0.5f), y = clamp(y - 0.5f, -1, planes.height - 0.5f);
  const I column = take_whole(x), row = take_whole(y);
  const Filter filter{x, y};
  for (unsigned waiting = lane_bits(wanted); waiting;) {
    const int lane = __builtin_ctz(waiting), left = column[lane], top = row[lane];
    const I offset = column - left, served = wanted & (row == top) & (U(offset) < kWidth);
    const float* rows[kSide];
    UNROLL for (int i = 0; i < kSide; ++i) rows[i] =
        row_of(planes, top - kBefore + i, 0) + left - kBefore;
    UNROLL for (int c = 0; c < kCount; ++c) {
      __builtin_prefetch(rows[kSide - 1] + c * planes.stride + kAhead);
      const auto tap = [&](int i, int j)
                           INLINED { return pick(rows[i] + c * planes.stride + j, offset); };
      result[c] = select(served, filter.apply(tap, [](F w) INLINED { return w; }), result[c]);
    }
    waiting &= ~lane_bits(served);
  }
}

// The range that the network and the history work in.
constexpr float kRangeSlope = 0.36f / 2.30258509f;

INLINE F compress(F light, bool hdr) {
  return hdr ? kRangeSlope * ln(max(1 + 100 * light, splat(1e-4f))) : light;
}

INLINE F expand(F value, bool hdr) {
  return hdr ? (exp2<true>(clamp(value, 1e-4f, 3) * (3.32192809f / 0.36f)) - 1) * 0.01f : value;
}

}  // namespace
}  // namespace relume::upscaler
