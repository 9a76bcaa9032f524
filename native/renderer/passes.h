// The per-pixel work around the network, a row at a time. Their references are
// relume/backends/passes.py and flow.py. The loops are plain ones that compilers vectorise.
#pragma once

#include "../common/resample.h"
#include "contract.h"

namespace relume {
namespace {

constexpr int kRun = 64;  // pixels whose weights are worked out together

INLINE float saturate(float v) {  // NaN becomes 0
  v = v > 0 ? v : 0;
  return v < 1 ? v : 1;
}

template <class T>
constexpr bool kWhole = T(0.5f) == 0;
template <class T>
constexpr float kWhite = kWhole<T> ? float(T(-1)) : 1.f;

template <class T, int kChannels>
void to_colour(const void* frame, float* __restrict colour, Index width) {
  const T* __restrict from = static_cast<const T*>(frame);
  for (Index x = 0; x < width; ++x) {
    UNROLL for (int c = 0; c < 3; ++c) {
      colour[3 * x + c] = saturate(from[kChannels * x + c] / kWhite<T>);
    }
  }
}

template <class T, int kChannels>
void apply_edit(const void* frame, const float* __restrict colour,
                const float* __restrict predicted, const float* __restrict mask, float intensity,
                void* __restrict result, Index width) {
  const T* __restrict from = static_cast<const T*>(frame);
  T* __restrict to = static_cast<T*>(result);
  const auto edit = [&](Index x, float weight) INLINED {
    UNROLL for (int c = 0; c < 3; ++c) {
      const float old = colour[3 * x + c];
      const float edited = saturate(old + weight * (predicted[3 * x + c] - old));
      const Index at = kChannels * x + c;
      to[at] = kWhole<T> ? T(int(edited * kWhite<T> + 0.5f)) : T(from[at] + (edited - old));
    }
    if (kChannels == 4) to[4 * x + 3] = from[4 * x + 3];
  };
  if (mask) {
    for (Index x = 0; x < width; ++x) edit(x, intensity * mask[3 * x]);
  } else {
    for (Index x = 0; x < width; ++x) edit(x, intensity);
  }
}

inline void blend_history(const float* __restrict colour, const float* __restrict head,
                          const float* __restrict history, const float* __restrict confidence,
                          float blend_scale, float* __restrict predicted, int width) {
  const auto fresh = [&](Index x, int c) INLINED {
    return saturate(colour[3 * x + c] + head[kHeadValues * x + c] / 4);
  };
  if (!history) {
    for (Index x = 0; x < width; ++x) {
      UNROLL for (int c = 0; c < 3; ++c) predicted[3 * x + c] = fresh(x, c);
    }
    return;
  }
  float weight[kRun] = {};
  for (Index first = 0; first < width; first += kRun) {
    const Index count = width - first < kRun ? width - first : kRun;
    for (Index i = 0; i < count; ++i) weight[i] = head[kHeadValues * (first + i) + 3];
    for (int i = 0; i < kRun; i += kWidth) {
      const F odds = exp2<true>(limit(load(weight + i) * -1.44269504f, 100));
      store(weight + i, min(max(blend_scale / (1.f + odds), F{}), splat(1)));
    }
    if (confidence) {
      for (Index i = 0; i < count; ++i) weight[i] *= confidence[first + i];
    }
    for (Index i = 0, x = first; i < count; ++i, ++x) {
      UNROLL for (int c = 0; c < 3; ++c) {
        const float now = fresh(x, c);
        predicted[3 * x + c] = now + weight[i] * (history[3 * x + c] - now);
      }
    }
  }
}

inline void reproject(Image history, int y, const float* motion, float* result) {
  resample<CatmullRom>(history, y, motion, [=](Index x, Index count, const float* pixels) INLINED {
    __builtin_memcpy(result + 3 * x, pixels, 3 * count * sizeof(float));
  });
}

// The mean absolute difference of each pixel from where it was.
inline void mismatch(Image previous, int y, const float* motion, const float* __restrict current,
                     float* __restrict result) {
  resample<Bilinear>(previous, y, motion, [=](Index x, Index count, const float* pixels) INLINED {
    float gaps[3 * kWidth];
    for (Index i = 0; i < 3 * count; ++i) gaps[i] = __builtin_fabsf(pixels[i] - current[3 * x + i]);
    _Pragma("GCC unroll 1") for (Index i = 0; i < count; ++i) {
      result[x + i] = (gaps[3 * i] + gaps[3 * i + 1] + gaps[3 * i + 2]) * (1.f / 3);
    }
  });
}

template <class T>
constexpr FrameRows kFrameRows{{to_colour<T, 3>, to_colour<T, 4>},
                               {apply_edit<T, 3>, apply_edit<T, 4>}};

constexpr Rows kRows{{kFrameRows<uint8_t>, kFrameRows<uint16_t>, kFrameRows<float>},
                     blend_history,
                     reproject,
                     mismatch};

}  // namespace
}  // namespace relume
