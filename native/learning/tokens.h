// What both halves do alike: fetching a tile's tokens, and the residual sum that ends a pass.
#pragma once

#include "strips.h"

namespace relume::learning {
namespace {

struct Tokens {
  const Half& half;
  const int strips = half.channels / kSide;
  Index places[kTile] = {};  // in the picture. A zero token, outside it, has -1

  static Tokens run(const Half& half, Index tile) {
    Tokens tokens{half};
    const Index count = Index(half.batch) * half.height * half.width;
    for (int t = 0; t < kTile; ++t) {
      const Index token = tile * kTile + t;
      tokens.places[t] = token < count ? token * half.channels : -1;
    }
    return tokens;
  }

  // Slots are numbered by 4x4 quad, then by rows within the quad.
  static Tokens window(const Half& half, Index tile) {
    Tokens tokens{half};
    const auto [across, down] = windows_of(half);
    const Index picture = tile / across / down;
    const Index left = tile % across * 8 - half.shift_x;
    const Index top = tile / across % down * 8 - half.shift_y;
    for (int t = 0; t < kTile; ++t) {
      const Index x = left + t / 16 % 2 * 4 + t % 4, y = top + t / 32 * 4 + t / 4 % 4;
      const bool inside = 0 <= x && x < half.width && 0 <= y && y < half.height;
      const Index token = (picture * half.height + y) * half.width + x;
      tokens.places[t] = inside ? token * half.channels : -1;
    }
    return tokens;
  }

  // Fetches them to `to`, and returns the room after them.
  float* gather(const float* picture, float* to) const {
    for (int s = 0; s < strips; ++s, to += kStripSize) {
      fill(to, [&](int i, int t) INLINED {
        return places[t] < 0 ? F{} : load(picture + places[t] + s * kSide + i % kSide);
      });
    }
    return to;
  }

  // Writes skip * carried + inner @ matrix, where `inner` has `count` strips.
  [[gnu::noinline]] void finish(const float* carried, const float* inner, int count,
                                const float* matrix) const {
    for (int s = 0; s < strips; ++s) {
      const float *skip = half.skip.values + s * kSide, *own = carried + s * kStripSize;
      float* result = half.result + s * kSide;
      multiply(inner, count, matrix + s * count * kSquare, [&](unsigned i, F v) INLINED {
        const Index place = places[i / kSide];
        if (place >= 0)
          store(result + place + i % kSide, v + load(own + i) * load(skip + i % kSide));
      });
    }
  }

  // The end of a backward pass, from the gradient of the inner product's `count` strips.
  void finish_backward(const float* x, const float* upstream, const float* inner, int count) const {
    for (int s = 0; s < count; ++s) {
      correlate<true>(x, strips, inner + s * kStripSize,
                      half.inner.gradient + s * strips * kSquare);
    }
    for (int c = 0; c < half.channels; c += kWidth) {
      const int first = c / kSide * kStripSize + c % kSide;
      F sum{};
      for (int i = first; i < first + kStripSize; i += kSide)
        sum += load(x + i) * load(upstream + i);
      store(half.skip.gradient + c, load(half.skip.gradient + c) + sum);
    }
    finish(upstream, inner, count, half.inner.transposed);
  }

  // Adds to the outer matrix's gradient, for strip `index` of the `count` that it reads.
  void learn_outer(const float* strip, int index, int count, const float* upstream) const {
    for (int s = 0; s < strips; ++s) {
      float* gradient = half.outer.gradient + (s * count + index) * kSquare;
      correlate<true>(strip, 1, upstream + s * kStripSize, gradient);
    }
  }
};

}  // namespace
}  // namespace relume::learning
