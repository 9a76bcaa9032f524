// What the operations share. They are bound by memory, so the baseline's four lanes are enough.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "../../common/arrays.h"
#include "../../upscaler/constants.h"

namespace relume::upscaler_backward {

using namespace upscaler;  // its constants

// Without `gradients`, an operation fills `result`. With them, `result` holds the gradient of the
// result, and the operation adds to the gradients of its first inputs.
struct Call {
  std::vector<Input> inputs;
  Output result;
  std::vector<Output> gradients;

  bool backward() const { return !gradients.empty(); }
  float* gradient(size_t i) const { return backward() ? gradients[i].data() : nullptr; }

  // The first input's four sides.
  std::array<Index, 4> check(size_t count, size_t differentiable) const {
    require(inputs.size() == count && inputs[0].ndim() == 4 && inputs[0].size() > 0, "input");
    require(!backward() || gradients.size() == differentiable, "number of gradients");
    for (size_t i = 0; i < gradients.size(); ++i) {
      require(gradients[i].size() == inputs[i].size(), "gradient");
    }
    const auto side = [&](int axis) { return Index(inputs[0].shape(axis)); };
    return {side(0), side(1), side(2), side(3)};
  }
};

using Four = float __attribute__((vector_size(16)));

inline Four load(const float* p) {
  Four v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}
inline void store(float* p, Four v) { __builtin_memcpy(p, &v, sizeof v); }
inline void add(float* p, Four v) { store(p, load(p) + v); }
inline float sum(Four v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// NaN gives `low`, so that no position can lead outside an image.
inline float within(float v, float low, float high) { return v > low ? std::min(v, high) : low; }
inline Index clamped(Index i, Index count) { return std::clamp<Index>(i, 0, count - 1); }

}  // namespace relume::upscaler_backward
