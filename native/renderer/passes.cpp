// Python's view of the per-pixel work: checking the arrays, and sharing their rows among threads.
#include "../common/arrays.h"
#include "../common/thread_pool.h"
#include "../isa.h"

namespace relume {
namespace {

using namespace nb::literals;

// The size that all of one call's arrays must have.
struct Extent {
  int height, width;
  Index channels;

  template <class A>
  explicit Extent(const A& array) {
    require(array.ndim() == 3 && (array.shape(2) == 3 || array.shape(2) == 4), "image");
    height = int(array.shape(0)), width = int(array.shape(1)), channels = array.shape(2);
  }

  template <class T>
  auto by_row(T* data, Index depth) const {
    return [data, stride = width * depth](int y) { return data ? data + y * stride : nullptr; };
  }

  // A function from y to that row of the array, or to null if there is no array.
  template <class A>
  auto rows(const A& array, Index depth, const char* name) const {
    return by_row(shaped(array, {height, width, depth}, name), depth);
  }
  template <class A>
  auto rows(const A& array, const char* name) const {
    return by_row(shaped(array, {height, width}, name), 1);
  }

  Image whole(const Input& array, const char* name) const {
    return {shaped(array, {height, width, 3}, name), width, height};
  }
};

template <class T>
const FrameRows& rows_for(const InstructionSet& set) {
  return set.rows.by_type[sizeof(T) / 2];
}

template <class T>
void to_colour(const InstructionSet& set, ThreadPool& pool, const Array<const T>& frame,
               const Output& colour) {
  const Extent size(frame);
  const auto from = size.rows(frame, size.channels, "frame");
  const auto to = size.rows(colour, 3, "colour");
  const auto row = rows_for<T>(set).to_colour[size.channels - 3];
  pool.run(size.height, [&](int y, int) { row(from(y), to(y), size.width); });
}

void reproject(const InstructionSet& set, ThreadPool& pool, const Input& history,
               const Input& motion, const Output& result) {
  const Extent size(history);
  const Image from = size.whole(history, "history");
  const auto steps = size.rows(motion, 2, "motion");
  const auto to = size.rows(result, 3, "result");
  pool.run(size.height, [&](int y, int) { set.rows.reproject(from, y, steps(y), to(y)); });
}

void mismatch(const InstructionSet& set, ThreadPool& pool, const Input& previous,
              const Input& current, const Input& motion, const Output& result) {
  const Extent size(previous);
  const Image from = size.whole(previous, "previous frame");
  const auto now = size.rows(current, 3, "current frame"), steps = size.rows(motion, 2, "motion");
  const auto to = size.rows(result, "result");
  pool.run(size.height, [&](int y, int) { set.rows.mismatch(from, y, steps(y), now(y), to(y)); });
}

void blend_history(const InstructionSet& set, ThreadPool& pool, const Input& colour,
                   const Input& head, const std::optional<Input>& history,
                   const std::optional<Input>& confidence, float blend_scale,
                   const Output& predicted) {
  const Extent size(colour), padded(head);
  require(padded.height >= size.height && padded.width >= size.width, "head");
  const auto values = padded.rows(head, kHeadValues, "head");
  const auto now = size.rows(colour, 3, "colour"), before = size.rows(history, 3, "history");
  const auto trust = size.rows(confidence, "confidence");
  const auto to = size.rows(predicted, 3, "predicted");
  pool.run(size.height, [&](int y, int) {
    set.rows.blend_history(now(y), values(y), before(y), trust(y), blend_scale, to(y), size.width);
  });
}

template <class T>
void apply_edit(const InstructionSet& set, ThreadPool& pool, const Array<const T>& frame,
                const Input& colour, const Input& predicted, const std::optional<Input>& mask,
                float intensity, const Array<T>& result) {
  const Extent size(frame);
  const auto from = size.rows(frame, size.channels, "frame");
  const auto seen = size.rows(colour, 3, "colour"), wanted = size.rows(predicted, 3, "predicted");
  const auto shares = size.rows(mask, 3, "mask");
  const auto to = size.rows(result, size.channels, "result");
  const auto row = rows_for<T>(set).apply_edit[size.channels - 3];
  pool.run(size.height, [&](int y, int) {
    row(from(y), seen(y), wanted(y), shares(y), intensity, to(y), size.width);
  });
}

template <class T>
void bind_for(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  m.def("to_colour", to_colour<T>, "isa"_a, "pool"_a, "frame"_a.noconvert(), "colour"_a.noconvert(),
        unlocked);
  m.def("apply_edit", apply_edit<T>, "isa"_a, "pool"_a, "frame"_a.noconvert(), "colour"_a,
        "predicted"_a, "mask"_a.none(), "intensity"_a, "result"_a.noconvert(), unlocked);
}

}  // namespace

void bind_passes(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  bind_for<uint8_t>(m);
  bind_for<uint16_t>(m);
  bind_for<float>(m);
  m.def("reproject", reproject, "isa"_a, "pool"_a, "history"_a, "motion"_a, "result"_a.noconvert(),
        unlocked);
  m.def("mismatch", mismatch, "isa"_a, "pool"_a, "previous"_a, "current"_a, "motion"_a,
        "result"_a.noconvert(), unlocked);
  m.def("blend_history", blend_history, "isa"_a, "pool"_a, "colour"_a, "head"_a, "history"_a.none(),
        "confidence"_a.none(), "blend_scale"_a, "predicted"_a.noconvert(), unlocked);
}

}  // namespace relume
