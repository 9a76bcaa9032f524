// The contract of the training kernels: the two sublayers of a dense block, forward and backward.
//
// Images are PyTorch's [batch][height][width][channel]. A matrix is cut into strips of 32
// outputs, as [strip][input][32], and so is its gradient.
#pragma once

#include "../../common/types.h"

namespace relume::renderer_backward {

struct Matrix {
  const float *strips, *transposed;  // the second is for the backward pass alone
  float* gradient;
};

struct Vector {
  const float* values;
  float* gradient;
};

// result = skip * x + outer(f(inner(x))), where f is the activation or the attention.
// A backward pass writes x's gradient to `result`, and adds to those of the parameters.
struct Sublayer {
  const float *x, *upstream;
  float* result;
  int batch, height, width, channels;
  Matrix inner, outer;
  Vector skip, scale, position_bias;
  int shift_x, shift_y;  // in tokens
};

struct Windows {
  int across, down;
};

static constexpr Windows windows_of(const Sublayer& sublayer) {
  return {(sublayer.width + sublayer.shift_x + 7) / 8,
          (sublayer.height + sublayer.shift_y + 7) / 8};
}

// In floats.
static constexpr Index scratch_size(Index channels) { return (6 * channels + 64) * kTile; }

// Each takes one tile: 64 tokens in a row for the FFN, and a window for attention.
using Kernel = void (*)(const Sublayer&, Index tile, float* scratch);

struct Kernels {
  Kernel ffn, ffn_backward, attention, attention_backward;
};

}  // namespace relume::renderer_backward
