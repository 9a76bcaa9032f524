// What both sublayers do alike: fetching a tile's tokens, and the residual sum that ends a pass.
#pragma once

#include "gemm.h"

namespace relume::renderer_backward {
namespace {

struct Tokens {
  const Sublayer& sublayer;
  const int strips = sublayer.channels / kSide;
  Index places[kTile] = {};  // in the image. A zero token, outside it, has -1

  static Tokens run(const Sublayer& sublayer, Index tile) {
    Tokens tokens{sublayer};
    const Index count = Index(sublayer.batch) * sublayer.height * sublayer.width;
    for (int t = 0; t < kTile; ++t) {
      const Index token = tile * kTile + t;
      tokens.places[t] = token < count ? token * sublayer.channels : -1;
    }
    return tokens;
  }

  // Slots are numbered by 4x4 quad, then by rows within the quad.
  static Tokens window(const Sublayer& sublayer, Index tile) {
    Tokens tokens{sublayer};
    const auto [across, down] = windows_of(sublayer);
    const Index image = tile / across / down;
    const Index left = tile % across * 8 - sublayer.shift_x;
    const Index top = tile / across % down * 8 - sublayer.shift_y;
    for (int t = 0; t < kTile; ++t) {
      const Index x = left + t / 16 % 2 * 4 + t % 4, y = top + t / 32 * 4 + t / 4 % 4;
      const bool inside = 0 <= x && x < sublayer.width && 0 <= y && y < sublayer.height;
      const Index token = (image * sublayer.height + y) * sublayer.width + x;
      tokens.places[t] = inside ? token * sublayer.channels : -1;
    }
    return tokens;
  }

  // Fetches them to `to`, and returns the room after them.
  float* gather(const float* image, float* to) const {
    for (int s = 0; s < strips; ++s, to += kStripSize) {
      fill(to, [&](int i, int t) INLINED {
        return places[t] < 0 ? F{} : load(image + places[t] + s * kSide + i % kSide);
      });
    }
    return to;
  }

  // Writes skip * carried + inner @ matrix, where `inner` has `count` strips.
  [[gnu::noinline]] void finish(const float* carried, const float* inner, int count,
                                const float* matrix) const {
    for (int s = 0; s < strips; ++s) {
      const float *skip = sublayer.skip.values + s * kSide, *own = carried + s * kStripSize;
      float* result = sublayer.result + s * kSide;
      gemm(inner, count, matrix + s * count * kSquare, [&](unsigned i, F v) INLINED {
        const Index place = places[i / kSide];
        if (place >= 0)
          store(result + place + i % kSide, v + load(own + i) * load(skip + i % kSide));
      });
    }
  }

  // The end of a backward pass, from the gradient of the inner GEMM's `count` strips.
  void finish_backward(const float* x, const float* upstream, const float* inner, int count) const {
    for (int s = 0; s < count; ++s) {
      gemm_transposed<true>(x, strips, inner + s * kStripSize,
                            sublayer.inner.gradient + s * strips * kSquare);
    }
    for (int c = 0; c < sublayer.channels; c += kWidth) {
      const int first = c / kSide * kStripSize + c % kSide;
      F sum{};
      for (int i = first; i < first + kStripSize; i += kSide)
        sum += load(x + i) * load(upstream + i);
      store(sublayer.skip.gradient + c, load(sublayer.skip.gradient + c) + sum);
    }
    finish(upstream, inner, count, sublayer.inner.transposed);
  }

  // Adds to the outer matrix's gradient, for strip `index` of the `count` that it reads.
  void add_outer_gradient(const float* strip, int index, int count, const float* upstream) const {
    for (int s = 0; s < strips; ++s) {
      float* gradient = sublayer.outer.gradient + (s * count + index) * kSquare;
      gemm_transposed<true>(strip, 1, upstream + s * kStripSize, gradient);
    }
  }
};

}  // namespace
}  // namespace relume::renderer_backward
