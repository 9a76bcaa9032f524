// The activation and the window attention, with their gradients. See
// backends/torch/upscaler_ops.py.
#pragma once

#include "call.h"

namespace relume::upscaler_backward {

constexpr int kSlots = 16, kHead = 32;

inline void activate(const Call& call) {
  call.check(1, 1);
  const size_t count = call.result.size();
  require(count == call.inputs[0].size(), "result");
  const float* z = call.inputs[0].data();
  float *result = call.result.data(), *gradient = call.gradient(0);
  const auto held = [](float v) { return std::min(std::max(v, -2.f), 2.f); };
  const auto gate = [](float r) {
    return 0.5f + r * (kActivationSlope - kActivationCurve * std::abs(r));
  };
  if (!gradient) {
    for (size_t i = 0; i < count; ++i) result[i] = z[i] * gate(held(z[i]));
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const float r = held(z[i]), bend = r * (kActivationSlope - 2 * kActivationCurve * std::abs(r));
    gradient[i] += result[i] * (gate(r) + (r == z[i] ? bend : 0.f));
  }
}

// A matrix of one window: a row for each slot.
template <int kColumns>
struct Slots {
  float at[kSlots][kColumns];
};

// out[i][j] is the sum over k of left(i, k) * right[k][j].
template <int kColumns, int kDepth, class Left>
Slots<kColumns> gemm(Left left, const float (&right)[kDepth][kColumns]) {
  Slots<kColumns> out;
  for (int i = 0; i < kSlots; ++i) {
    Four sums[kColumns / 4] = {};
    for (int k = 0; k < kDepth; ++k) {
      const float factor = left(i, k);
      for (int j = 0; j < kColumns / 4; ++j) sums[j] += factor * load(right[k] + 4 * j);
    }
    for (int j = 0; j < kColumns / 4; ++j) store(out.at[i] + 4 * j, sums[j]);
  }
  return out;
}

inline Slots<kSlots> dot_rows(const Slots<kHead>& a, const Slots<kHead>& b) {
  float turned[kHead][kSlots];
  for (int i = 0; i < kSlots; ++i) {
    for (int k = 0; k < kHead; ++k) turned[k][i] = b.at[i][k];
  }
  return gemm([&](int i, int k) { return a.at[i][k]; }, turned);
}

// Where one head's slots lie in an image. Reflected slots are read, but give no result.
struct Window {
  Index offset[kSlots];
  bool real[kSlots];

  Slots<kHead> read(const float* image, bool only_real = false) const {
    Slots<kHead> rows{};
    for (int i = 0; i < kSlots; ++i) {
      if (real[i] || !only_real) std::copy_n(image + offset[i], kHead, rows.at[i]);
    }
    return rows;
  }

  void add_to(float* image, const Slots<kHead>& rows) const {
    for (int i = 0; i < kSlots; ++i) {
      for (int k = 0; k < kHead; k += 4) add(image + offset[i] + k, load(rows.at[i] + k));
    }
  }
};

inline void attend_window(const Call& call, const Window& window, Index head) {
  const auto queries = window.read(call.inputs[0].data());
  const auto values = window.read(call.inputs[1].data());
  const float* table = call.inputs[2].data() + head * kSlots * kSlots;
  Slots<kSlots> t = dot_rows(queries, queries), shares{};
  for (int i = 0; i < kSlots; ++i) {
    if (!window.real[i]) continue;
    float total = 0;
    for (int j = 0; j < kSlots; ++j) {
      const float v = within((t.at[i][j] + table[i * kSlots + j]) * (1 / kScoreLimit), -1, 1);
      t.at[i][j] = v;
      total += shares.at[i][j] = std::exp(kScoreCap * v * (1.5f - 0.5f * v * v));
    }
    for (float& share : shares.at[i]) share /= total;
  }
  if (!call.backward()) {
    const auto mixed = gemm([&](int i, int k) { return shares.at[i][k]; }, values.at);
    for (int i = 0; i < kSlots; ++i) {
      if (window.real[i]) std::copy_n(mixed.at[i], kHead, call.result.data() + window.offset[i]);
    }
    return;
  }
  const auto upstream = window.read(call.result.data(), true);
  Slots<kSlots> d = dot_rows(upstream, values);
  float* d_table = call.gradient(2) + head * kSlots * kSlots;
  for (int i = 0; i < kSlots; ++i) {
    float mean = 0;
    for (int j = 0; j < kSlots; ++j) mean += shares.at[i][j] * d.at[i][j];
    for (int j = 0; j < kSlots; ++j) {
      const float slope = 1.5f * kScoreCap / kScoreLimit * (1 - t.at[i][j] * t.at[i][j]);
      d_table[i * kSlots + j] += d.at[i][j] = shares.at[i][j] * (d.at[i][j] - mean) * slope;
    }
  }
  const auto both_ways = [&](int i, int k) { return d.at[i][k] + d.at[k][i]; };
  const auto turned = [&](int i, int k) { return shares.at[k][i]; };
  window.add_to(call.gradient(0), gemm(both_ways, queries.at));
  window.add_to(call.gradient(1), gemm(turned, upstream.at));
}

// Queries and values [B, rows, columns, 32 heads], and the table [heads, 16, 16].
inline void attend(const Call& call, int shift_y, int shift_x) {
  const auto [batch, rows, columns, channels] = call.check(3, 3);
  require(rows % 4 == 0 && columns % 4 == 0 && channels % kHead == 0, "grid");
  require((shift_y == 0 || shift_y == 2) && (shift_x == 0 || shift_x == 2), "shift");
  shaped(call.inputs[1], {batch, rows, columns, channels}, "values");
  shaped(call.inputs[2], {channels / kHead, kSlots, kSlots}, "table");
  shaped(call.result, {batch, rows, columns, channels}, "result");
  const auto reflect = [](Index i, Index n) { return i < 0 ? -i : i < n ? i : 2 * n - 2 - i; };
  for (Index b = 0; b < batch; ++b) {
    for (Index top = -shift_y; top < rows; top += 4) {
      for (Index left = -shift_x; left < columns; left += 4) {
        for (Index head = 0; head < channels / kHead; ++head) {
          Window window;
          for (int i = 0; i < kSlots; ++i) {
            const Index y = reflect(top + i / 4, rows), x = reflect(left + i % 4, columns);
            window.offset[i] = ((b * rows + y) * columns + x) * channels + head * kHead;
            window.real[i] = y == top + i / 4 && x == left + i % 4;
          }
          attend_window(call, window, head);
        }
      }
    }
  }
}

}  // namespace relume::upscaler_backward
