// Reading an RGB image at the places that a row of motion vectors point to.
#pragma once

#include "arithmetic.h"

namespace relume {
namespace {

// A filter has weights for kWidth pixels. `apply` takes tap(row, column), and pick(weights), which
// lines the weights up with the taps' values.
struct Bilinear {
  static constexpr int kSide = 2;
  F across, down;

  template <class Tap, class Pick>
  INLINE auto apply(Tap tap, Pick pick) const {
    const auto line = [&](int row) INLINED {
      return tap(row, 0) + (tap(row, 1) - tap(row, 0)) * pick(across);
    };
    return line(0) + (line(1) - line(0)) * pick(down);
  }
};

// The original's five bilinear taps are the 4x4 Catmull-Rom taps without their corners.
struct CatmullRom {
  static constexpr int kSide = 4;
  F across[kSide], down[kSide];

  INLINE static void weigh(F f, F* weights) {
    weights[0] = f * (-0.5f + f * (1 - 0.5f * f));
    weights[1] = 1 + f * f * (-2.5f + 1.5f * f);
    weights[3] = f * f * (-0.5f + 0.5f * f);
    weights[2] = 1 - weights[0] - weights[1] - weights[3];
  }

  INLINE CatmullRom(F x, F y) {
    weigh(x, across);
    weigh(y, down);
    const F scale = 1 / (1 - (across[0] + across[3]) * (down[0] + down[3]));
    UNROLL for (F& weight : down) weight *= scale;
  }

  template <class Tap, class Pick>
  INLINE auto apply(Tap tap, Pick pick) const {
    const auto inner = [&](int row) INLINED {
      return tap(row, 1) * pick(across[1]) + tap(row, 2) * pick(across[2]);
    };
    const auto whole = [&](int row) INLINED {
      return inner(row) + tap(row, 0) * pick(across[0]) + tap(row, 3) * pick(across[3]);
    };
    return inner(0) * pick(down[0]) + inner(3) * pick(down[3]) + whole(1) * pick(down[1]) +
           whole(2) * pick(down[2]);
  }
};

using Rgb = float __attribute__((vector_size(16)));  // the fourth value means nothing

// One of three vectors that hold each value of v three times.
template <int kPart, int... kLane>
INLINE F thrice(F v, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(v, v, (kPart * kWidth + kLane) / 3 ...);
}

INLINE bool all_zero(I v) {
  uint64_t words[kWidth / 2], any = 0;
  __builtin_memcpy(words, &v, sizeof v);
  UNROLL for (const uint64_t word : words) any |= word;
  return !any;
}

// Leaves the fraction in `step`, and gives the whole pixels.
INLINE I take_whole(F& step) {
  step = limit(step, 0x1p24f);  // so that they fit an int
  I whole = __builtin_convertvector(step, I);
  whole += step < __builtin_convertvector(whole, F);  // true is -1
  step -= __builtin_convertvector(whole, F);
  return whole;
}

// Pixel i, where its taps from (x, y) may leave the image.
template <class Filter>
[[gnu::noinline]] Rgb sample_at_edge(const Image& image, int x, int y, const Filter& filter,
                                     int i) {
  const auto clamp = [](int v, int length) { return v < 0 ? 0 : v < length ? v : length - 1; };
  const auto tap = [&](int row, int column) {
    const Index line = Index(clamp(y + row, image.height)) * image.width;
    const float* p = image.data + 3 * (line + clamp(x + column, image.width));
    return Rgb{p[0], p[1], p[2], 0};
  };
  return filter.apply(tap, [i](const F& weights) { return weights[i]; });
}

// The kWidth pixels from (x, y), as RGB values in a row and one more value that means nothing.
template <class Filter>
INLINE void sample(const Image& image, int x, int y, const float* motion, float* pixels) {
  constexpr int kSide = Filter::kSide, kBefore = kSide / 2 - 1;
  const F first = load(motion), second = load(motion + kWidth);
  F dx = alternate<1, 0>(first, second), dy = alternate<1, 1>(first, second);
  const I left = take_whole(dx) + (x - kBefore), top = take_whole(dy) + (y - kBefore);
  const Filter filter{dx, dy};
  const Index stride = 3 * Index(image.width);
  const auto fits = [&](int column, int row, int columns) INLINED {
    return (column | row) >= 0 && column + columns <= image.width && row + kSide <= image.height;
  };
  // Most neighbours move by the same whole pixels, and then their taps are neighbours too.
  if (all_zero((left ^ left[0]) | (top ^ top[0])) && fits(left[0], top[0], kWidth + kSide - 1)) {
    const auto part = [&]<int kPart>() INLINED {
      const float* corner = image.data + top[0] * stride + 3 * Index(left[0]) + kPart * kWidth;
      const auto tap = [=](int row, int column)
                           INLINED { return load(corner + row * stride + 3 * column); };
      store(pixels + kPart * kWidth, filter.apply(tap, [](F weights) INLINED {
        return thrice<kPart>(weights, std::make_integer_sequence<int, kWidth>{});
      }));
    };
    part.template operator()<0>(), part.template operator()<1>(), part.template operator()<2>();
    return;
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < kWidth; ++i) {
    Rgb mean;
    if (fits(left[i] + i, top[i], kSide + 1)) {  // each tap reads one value past its pixel
      const float* corner = image.data + top[i] * stride + 3 * Index(left[i] + i);
      const auto tap = [=](int row, int column) INLINED {
        Rgb v;
        __builtin_memcpy(&v, corner + row * stride + 3 * column, sizeof v);
        return v;
      };
      mean = filter.apply(tap, [i](const F& weights) INLINED { return weights[i]; });
    } else {
      mean = sample_at_edge(image, left[i] + i, top[i], filter, i);
    }
    __builtin_memcpy(pixels + 3 * i, &mean, sizeof mean);
  }
}

// Calls take(x, count, pixels) along row y.
template <class Filter, class Take>
INLINE void resample(const Image& image, int y, const float* motion, Take take) {
  float pixels[3 * kWidth + 1];
  int x = 0;
  for (; x + kWidth <= image.width; x += kWidth) {
    sample<Filter>(image, x, y, motion + 2 * Index(x), pixels);
    take(x, kWidth, pixels);
  }
  if (const int rest = image.width - x) {
    float steps[2 * kWidth] = {};
    __builtin_memcpy(steps, motion + 2 * Index(x), 2 * rest * sizeof(float));
    sample<Filter>(image, x, y, steps, pixels);
    take(x, rest, pixels);
  }
}

}  // namespace
}  // namespace relume
