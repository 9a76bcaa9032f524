// A band of canvas rows, from the blend to the state and the output. What is shown never leaves
// the cache at the canvas' size, at the price of two more rows at each end.
#pragma once

#include "canvas.h"

namespace relume::upscaler {
namespace {

// The canvas pixel at the middle of an output pixel's taps.
constexpr int middle_tap(int output) { return (6 * output + 3) / 4; }

// The weighted sum, clipped to the range of its taps. Odd outputs take the weights in reverse.
template <class Tap>
INLINE F reduce(I odd, Tap tap) {
  F sum{}, low = tap(0), high = low;
  UNROLL for (int i = 0; i < kTaps; ++i) {
    const F v = tap(i);
    sum += v * select(odd, splat(kReduction[kTaps - 1 - i]), splat(kReduction[i]));
    low = min(low, v), high = max(high, v);
  }
  return min(max(sum, low), high);
}

template <int... kLane>
INLINE void reduce_across(const float* from, int outputs, float* to,
                          std::integer_sequence<int, kLane...>) {
  for (int x = 0; x < outputs; x += kWidth) {
    const float* first = from + middle_tap(x) - kTaps / 2;
    store(to + x, reduce(I{-(kLane % 2)...}, [=](int i) INLINED {
            return __builtin_shufflevector(load(first + i), load(first + i + kWidth),
                                           middle_tap(kLane)...);
          }));
  }
}

// Output row y, from the last kTaps canvas rows, which are already narrow.
inline void write_output(const Frame& frame, int y, const Planes& narrow, const Planes& row) {
  const float gain = 1 / frame.now.exposure;
  for (int c = 0; c < 3; ++c) {
    const float* taps[kTaps];
    for (int i = 0; i < kTaps; ++i) {
      const int source = clamp(middle_tap(y) - kTaps / 2 + i, 0, frame.now.history.height - 1);
      taps[i] = recent_row(narrow, source, c);
    }
    float* to = row_of(row, 0, c);
    for (int x = 0; x < row.width; x += kWidth) {
      const F v = reduce(I{} - y % 2, [&](int i) INLINED { return load(taps[i] + x); });
      store(to + x, expand(v, frame.hdr) * gain);
    }
  }
  interleave(row.data, row.stride, row.width, frame.output + 3 * Index(y) * row.width);
}

// Stores row y of the history and, if that completes a pair, a row of its reduced copy.
inline void remember(const Frame& frame, int y, const Planes& kept) {
  const Planes &history = frame.now.history, &reduced = frame.now.reduced;
  const bool hdr = frame.hdr;
  for (int c = 0; c < 3; ++c) {
    const float* from = recent_row(kept, y, c);
    float* to = row_of(history, y, c);
    for (int x = 0; x < kept.width; x += kWidth) store(to + x, compress(load(from + x), hdr));
  }
  repeat_edges(history, y, 0, 3);
  if (y % 2 == 0 && y + 1 < history.height) return;
  for (int c = 0; c < 3; ++c) {
    const float *upper = recent_row(kept, y / 2 * 2, c), *lower = recent_row(kept, y, c);
    float* to = row_of(reduced, y / 2, c);
    for (int x = 0; x < reduced.width; x += kWidth) {
      const auto pairs = [&](int at) INLINED { return load(upper + at) + load(lower + at); };
      const F a = pairs(2 * x), b = pairs(2 * x + kWidth);
      store(to + x, compress((alternate<1, 0>(a, b) + alternate<1, 1>(a, b)) * 0.25f, hdr));
    }
  }
  repeat_edges(reduced, y / 2, 0, 3);
}

inline void run_band(const Frame& frame, Span rows, float* scratch) {
  const Planes& canvas = frame.now.history;
  const int width = canvas.width / 3 * 2, end = rows.first + rows.count, last = canvas.height - 1;
  const Planes kept = take_planes(scratch, canvas.width, kTogether + 1, 3);
  const Planes shown = take_planes(scratch, canvas.width, kTogether, 3);
  const Planes narrow = take_planes(scratch, width, kTaps, 3);
  const Planes output = take_planes(scratch, width, 1, 3);
  static_assert(3 * (2 * kTogether + kTaps + 2) <= kScratchRows);
  const int top = clamp(rows.first - kTaps / 2, 0, last),
            bottom = clamp(end - 1 + kTaps / 2, 0, last);
  int blended = top,
      next = rows.first / 3 * 2;  // the first canvas row, and output row, not yet made
  for (int y = top; y <= bottom; ++y) {
    if (y == blended) {
      const int32_t* middle = frame.down.middle;
      while (blended <= bottom && blended < y + kTogether && middle[blended] == middle[y])
        ++blended;
      blend_rows(frame, {y, blended - y}, kept, shown);
    }
    if (y >= rows.first && y < end) remember(frame, y, kept);
    repeat_edges(shown, y % shown.height, 0, 3);
    for (int c = 0; c < 3; ++c) {
      reduce_across(recent_row(shown, y, c), width, recent_row(narrow, y, c),
                    std::make_integer_sequence<int, kWidth>{});
    }
    for (; next < end / 3 * 2 && clamp(middle_tap(next) + kTaps / 2, 0, last) <= y; ++next) {
      write_output(frame, next, narrow, output);
    }
  }
}

}  // namespace
}  // namespace relume::upscaler
