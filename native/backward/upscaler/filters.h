// The canvas' filters, with their gradients. See backends/torch/upscaler_ops.py.
#pragma once

#include "call.h"

namespace relume::upscaler_backward {

constexpr int kTap = 16;  // floats: three terms of the exponent, a gap, and up to 12 values

// Taps [B, h, w, kTap]; then for the columns and for the rows [B, count, 2]: the first tap's index
// and its offset. The result [B, values + 1, rows, columns] ends with the sum of the weights.
inline void gaussian(const Call& call) {
  const auto [batch, height, width, floats] = call.check(3, 1);
  require(floats == kTap && call.result.ndim() == 4, "taps");
  const Index count = Index(call.result.shape(1)) - 1, rows = call.result.shape(2),
              columns = call.result.shape(3), plane = rows * columns;
  require(0 < count && count <= 12 && Index(call.result.shape(0)) == batch, "result");
  const float* taps = call.inputs[0].data();
  const float* across = shaped(call.inputs[1], {batch, columns, 2}, "columns");
  const float* down = shaped(call.inputs[2], {batch, rows, 2}, "rows");
  float* gradient = call.gradient(0);
  for (Index line = 0; line < batch * rows; ++line) {
    const Index b = line / rows, top = Index(within(down[2 * line], -3, height));
    for (Index column = 0; column < columns; ++column) {
      const float* x = across + 2 * (b * columns + column);
      const Index left = Index(within(x[0], -3, width));
      Index at[9];
      Four terms[9], mean[3] = {};
      float weights[9], total = 0;
      for (int i = 0; i < 9; ++i) {
        const float dx = x[1] + i % 3, dy = down[2 * line + 1] + i / 3;
        const Index row = b * height + clamped(top + i / 3, height);
        at[i] = (row * width + clamped(left + i % 3, width)) * kTap;
        terms[i] = Four{dx * dx, dy * dy, dx * dy, 0};
        // The nearest tap's exponent is above -32, so lower ones than this count for nothing.
        total += weights[i] = std::exp(std::max(sum(load(taps + at[i]) * terms[i]), -60.f));
      }
      for (int i = 0; i < 9; ++i) {
        weights[i] /= total;
        for (int k = 0; k < 3; ++k) mean[k] += weights[i] * load(taps + at[i] + 4 + 4 * k);
      }
      float* result = call.result.data() + (b * count * rows + line) * columns + column;
      if (!gradient) {
        for (Index k = 0; k < count; ++k) result[k * plane] = mean[k / 4][k % 4];
        result[count * plane] = total;
        continue;
      }
      Four up[3] = {};
      for (Index k = 0; k < count; ++k) up[k / 4][k % 4] = result[k * plane];
      for (int i = 0; i < 9; ++i) {
        Four pull = {};
        for (int k = 0; k < 3; ++k) {
          pull += up[k] * (load(taps + at[i] + 4 + 4 * k) - mean[k]);
          add(gradient + at[i] + 4 + 4 * k, weights[i] * up[k]);
        }
        add(gradient + at[i], weights[i] * (sum(pull) + total * result[count * plane]) * terms[i]);
      }
    }
  }
}

// One axis of a Catmull-Rom lookup.
struct Cubic {
  Index index[4];
  Four weights;

  Cubic(float position, Index count) {
    const float moved = within(position + 3.5f, 0, count + 8), t = moved - Index(moved);
    for (int i = 0; i < 4; ++i) index[i] = clamped(Index(moved) - 5 + i, count);
    weights = ((Four{-0.5f, 1.5f, -1.5f, 0.5f} * t + Four{1, -2.5f, 2, -0.5f}) * t +
               Four{-0.5f, 0, 0.5f, 0}) *
                  t +
              Four{0, 1, 0, 0};
  }
};

// An image [B, H, W, 4] at positions [B, 2, H, W]. The result is [B, 3, H, W].
inline void catmull_rom(const Call& call) {
  const auto [batch, height, width, channels] = call.check(2, 1);
  require(channels == 4, "image");
  const float* positions = shaped(call.inputs[1], {batch, 2, height, width}, "positions");
  shaped(call.result, {batch, 3, height, width}, "result");
  const Index plane = height * width, row_length = width;  // Clang 14 captures no binding
  const float* image = call.inputs[0].data();
  float* gradient = call.gradient(0);
  for (Index b = 0; b < batch; ++b) {
    for (Index p = 0; p < plane; ++p) {
      const Cubic x(positions[2 * b * plane + p], width);
      const Cubic y(positions[(2 * b + 1) * plane + p], height);
      const float scale = 1 / (1 - (x.weights[0] + x.weights[3]) * (y.weights[0] + y.weights[3]));
      const auto each_tap = [&](auto visit) {
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) {
          if (i / 4 % 3 == 0 && i % 4 % 3 == 0) continue;
          const Index at = b * plane + y.index[i / 4] * row_length + x.index[i % 4];
          visit(4 * at, y.weights[i / 4] * x.weights[i % 4]);
        }
      };
      float* result = call.result.data() + 3 * b * plane + p;
      if (gradient) {
        const Four up = scale * Four{result[0], result[plane], result[2 * plane], 0};
        each_tap([&](Index at, float weight) { add(gradient + at, weight * up); });
      } else {
        Four total = {};
        each_tap([&](Index at, float weight) { total += weight * load(image + at); });
        for (int k = 0; k < 3; ++k) result[k * plane] = scale * total[k];
      }
    }
  }
}

// Each row of [B, C, H, W] from three pixels to two, and turned: the result is [B, C, 2 W / 3, H].
inline void reduce(const Call& call) {
  const auto [batch, channels, height, width] = call.check(1, 1);
  const Index count = width / 3 * 2;
  require(width % 3 == 0, "width");
  shaped(call.result, {batch, channels, count, height}, "result");
  const float* image = call.inputs[0].data();
  float* gradient = call.gradient(0);
  for (Index row = 0; row < batch * channels * height; ++row) {
    float* result = call.result.data() + row / height * count * height + row % height;
    for (Index o = 0; o < count; ++o, result += height) {
      Index at[5];
      float total = 0, least = INFINITY, most = -INFINITY;
      for (int i = 0; i < 5; ++i) {
        at[i] = row * width + clamped(o / 2 * 3 + (o % 2 ? 4 - i : i - 2), width);
        const float tap = image[at[i]];
        total += kReduction[i] * tap, least = std::min(least, tap), most = std::max(most, tap);
      }
      const float held = std::min(std::max(total, least), most);
      if (!gradient) {
        *result = held;
      } else if (held == total) {
        for (int i = 0; i < 5; ++i) gradient[at[i]] += kReduction[i] * *result;
      } else {
        int ties = 0;
        for (const Index i : at) ties += image[i] == held;
        for (const Index i : at) gradient[i] += image[i] == held ? *result / ties : 0;
      }
    }
  }
}

}  // namespace relume::upscaler_backward
