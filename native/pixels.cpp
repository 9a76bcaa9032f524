// The per-pixel work around the network. The twins of these are in relume/frame/reference.py.
#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "arrays.h"
#include "pool.h"

namespace relume {
namespace {

using namespace nb::literals;

float saturate(float v) { return std::min(std::max(0.f, v), 1.f); }  // NaN becomes 0

template <class T>
constexpr float kWhite = std::is_integral_v<T> ? float(std::numeric_limits<T>::max()) : 1.f;

struct Picture {
  Index height, width, channels;

  template <class A>
  explicit Picture(const A& array) {
    require(array.ndim() == 3 && array.shape(2) >= 3, "picture");
    height = array.shape(0), width = array.shape(1), channels = array.shape(2);
  }

  template <class A>
  auto* alike(const A& array, Index depth, const char* name) const {
    return shaped(array, {height, width, depth}, name);
  }

  template <class Visit>
  void each_pixel(Pool& pool, Visit visit) const {
    pool.run(int(height), [&](int y, int) {
      const Visit local = visit;  // a copy, which byte stores cannot alias
      for (Index x = 0, count = width; x < count; ++x) local(x, y, y * count + x);
    });
  }
};

template <class T>
void to_colour(Pool& pool, const Array<const T>& frame, const Output& colour) {
  const Picture picture(frame);
  const T* from = frame.data();
  float* to = picture.alike(colour, 3, "colour");
  picture.each_pixel(pool, [=](Index, Index, Index i) {
    for (int c = 0; c < 3; ++c)
      to[3 * i + c] = saturate(from[picture.channels * i + c] / kWhite<T>);
  });
}

// Catmull-Rom weights of four pixels along one axis, and their clamped positions.
struct Taps {
  float weight[4];
  Index at[4];

  Taps(Index pixel, float motion, Index length) {
    const float step = std::min(std::max(-0x1p24f, motion), 0x1p24f);  // so that it fits an Index
    const Index whole = Index(step) - (step < float(Index(step)));
    const float f = step - float(whole);
    weight[0] = f * (-0.5f + f * (1 - 0.5f * f));
    weight[1] = 1 + f * f * (-2.5f + 1.5f * f);
    weight[3] = f * f * (-0.5f + 0.5f * f);
    weight[2] = 1 - weight[0] - weight[1] - weight[3];
    for (int i = 0; i < 4; ++i) at[i] = std::clamp<Index>(pixel + whole - 1 + i, 0, length - 1);
  }
};

// The five bilinear taps of the filter are the 4x4 Catmull-Rom taps without their corners.
void reproject(Pool& pool, const Input& history, const Input& motion, const Output& result) {
  const Picture picture(history);
  const float* from = picture.alike(history, 3, "history");
  const float* steps = picture.alike(motion, 2, "motion");
  float* to = picture.alike(result, 3, "result");
  picture.each_pixel(pool, [=](Index x, Index y, Index i) {
    using Rgb = float __attribute__((vector_size(16)));
    const Taps across(x, steps[2 * i], picture.width), down(y, steps[2 * i + 1], picture.height);
    const auto tap = [&](int row, int column) {
      const float* p = from + 3 * (down.at[row] * picture.width + across.at[column]);
      return Rgb{p[0], p[1], p[2], 0} * across.weight[column];
    };
    const auto inner = [&](int row) { return tap(row, 1) + tap(row, 2); };
    const auto whole = [&](int row) { return inner(row) + (tap(row, 0) + tap(row, 3)); };
    const Rgb sum = inner(0) * down.weight[0] + whole(1) * down.weight[1] +
                    (whole(2) * down.weight[2] + inner(3) * down.weight[3]);
    const float corners = (across.weight[0] + across.weight[3]) * (down.weight[0] + down.weight[3]);
    const Rgb mean = sum / (1 - corners);
    for (int c = 0; c < 3; ++c) to[3 * i + c] = mean[c];
  });
}

void blend_history(Pool& pool, const Input& colour, const Input& head,
                   const std::optional<Input>& history, const std::optional<Input>& confidence,
                   float blend_scale, const Output& neural) {
  const Picture picture(colour), field(head);
  require(field.height >= picture.height && field.width >= picture.width, "head");
  const float* values = field.alike(head, kHeadValues, "head");
  const float* now = picture.alike(colour, 3, "colour");
  const float* before = picture.alike(history, 3, "history");
  const float* trust = shaped(confidence, {picture.height, picture.width}, "confidence");
  float* to = picture.alike(neural, 3, "neural");
  picture.each_pixel(pool, [=](Index x, Index y, Index i) {
    const float* h = values + (y * field.width + x) * kHeadValues;
    const float weight =
        before ? saturate(blend_scale / (1 + std::exp(-h[3]))) * (trust ? trust[i] : 1) : 0;
    for (int c = 0; c < 3; ++c) {
      const float fresh = saturate(now[3 * i + c] + h[c] / 4);
      to[3 * i + c] = before ? fresh + weight * (before[3 * i + c] - fresh) : fresh;
    }
  });
}

template <class T>
void apply_edit(Pool& pool, const Array<const T>& frame, const Input& colour, const Input& neural,
                const std::optional<Input>& mask, float intensity, const Array<T>& result) {
  const Picture picture(frame);
  const T* from = frame.data();
  const float* seen = picture.alike(colour, 3, "colour");
  const float* wanted = picture.alike(neural, 3, "neural");
  const float* shares = picture.alike(mask, 3, "mask");
  T* to = picture.alike(result, picture.channels, "result");
  picture.each_pixel(pool, [=](Index, Index, Index i) {
    const float weight = shares ? intensity * shares[3 * i] : intensity;
    const Index first = picture.channels * i;
    for (int c = 0; c < 3; ++c) {
      const float old = seen[3 * i + c],
                  edited = saturate(old + weight * (wanted[3 * i + c] - old));
      to[first + c] = std::is_integral_v<T> ? T(edited * kWhite<T> + 0.5f)
                                            : T(from[first + c] + (edited - old));
    }
    if (picture.channels > 3) to[first + 3] = from[first + 3];
  });
}

template <class T>
void bind_for(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  m.def("to_colour", to_colour<T>, "pool"_a, "frame"_a.noconvert(), "colour"_a.noconvert(),
        unlocked);
  m.def("apply_edit", apply_edit<T>, "pool"_a, "frame"_a.noconvert(), "colour"_a, "neural"_a,
        "mask"_a.none(), "intensity"_a, "result"_a.noconvert(), unlocked);
}

}  // namespace

void bind_pixels(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  bind_for<uint8_t>(m);
  bind_for<uint16_t>(m);
  bind_for<float>(m);
  m.def("reproject", reproject, "pool"_a, "history"_a, "motion"_a, "result"_a.noconvert(),
        unlocked);
  m.def("blend_history", blend_history, "pool"_a, "colour"_a, "head"_a, "history"_a.none(),
        "confidence"_a.none(), "blend_scale"_a, "neural"_a.noconvert(), unlocked);
}

}  // namespace relume
