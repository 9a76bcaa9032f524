// The contract of the training kernels: the two halves of a dense block, forward and backward.
//
// Pictures are PyTorch's [batch][height][width][channel]. A matrix is cut into strips of 32
// outputs, as [strip][input][32], and so is its gradient.
#pragma once

#include "../kernels.h"

namespace relume::learning {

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
struct Half {
  const float *x, *upstream;
  float* result;
  int batch, height, width, channels;
  Matrix inner, outer;
  Vector skip, scale, prior;
  int shift_x, shift_y;  // in tokens
};

struct Windows {
  int across, down;
};

static constexpr Windows windows_of(const Half& half) {
  return {(half.width + half.shift_x + 7) / 8, (half.height + half.shift_y + 7) / 8};
}

// In floats.
static constexpr Index scratch_size(Index channels) { return (6 * channels + 64) * kTile; }

// Each takes one tile: 64 tokens in a row for the FFN, and a window for attention.
using Kernel = void (*)(const Half&, Index tile, float* scratch);

struct Halves {
  Kernel ffn, ffn_backward, attention, attention_backward;
};

}  // namespace relume::learning
