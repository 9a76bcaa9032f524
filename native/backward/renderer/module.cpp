#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <vector>

#include "../../common/arrays.h"
#include "contract.h"

namespace relume::renderer_backward {

extern const Kernels portable_backward, avx2_backward, avx512_backward, avx512bf16_backward,
    neon_backward;

namespace {

// `set` is a name from the engine, which knows what this CPU can run.
const Kernels& kernels_for([[maybe_unused]] std::string_view set) {
#if defined(RELUME_X86)
  if (set == "avx512bf16") return avx512bf16_backward;
  if (set.starts_with("avx512") || set == "amxbf16") return avx512_backward;
  if (set == "avx2") return avx2_backward;
#elif defined(RELUME_ARM)
  if (set.starts_with("neon")) return neon_backward;
#endif
  return portable_backward;
}

// Checks the shapes of a sublayer's parameters, or of their gradients, and gives their data.
template <class T>
std::vector<T*> unpack(const std::vector<Array<T>>& arrays, Index channels, bool attends) {
  require(arrays.size() == (attends ? 5 : 3), "number of parameters");
  const Index strips = channels / 32;
  std::vector<T*> data{
      shaped(arrays[0], {(attends ? 3 : 4) * strips, channels, 32}, "inner matrix"),
      shaped(arrays[1], {strips, (attends ? 1 : 4) * channels, 32}, "outer matrix"),
      shaped(arrays[2], {channels}, "skip"),
      attends ? shaped(arrays[3], {strips}, "scale") : nullptr,
      attends ? shaped(arrays[4], {strips, 2, kTile, 32}, "prior") : nullptr};
  return data;
}

void run(std::string_view set, const Input& x, const Output& result,
         const std::vector<Input>& parameters, int shift_x, int shift_y, int part, int parts,
         const std::optional<Input>& upstream, const std::vector<Input>& transposed,
         const std::vector<Output>& gradients) {
  require(x.ndim() == 4 && x.size() < 1ull << 40 && x.shape(3) % 32 == 0 && x.shape(3), "image");
  require(0 <= part && part < parts, "part");
  require(0 <= shift_x && shift_x < 8 && 0 <= shift_y && shift_y < 8, "shift");
  const int batch = x.shape(0), height = x.shape(1), width = x.shape(2), channels = x.shape(3);
  const bool attends = parameters.size() > 3;
  const auto values = unpack(parameters, channels, attends);
  const auto sums = upstream ? unpack(gradients, channels, attends) : std::vector<float*>(5);
  Sublayer sublayer{shaped(x, {batch, height, width, channels}, "image"),
                    shaped(upstream, {batch, height, width, channels}, "gradient"),
                    shaped(result, {batch, height, width, channels}, "result"),
                    batch,
                    height,
                    width,
                    channels,
                    {values[0], nullptr, sums[0]},
                    {values[1], nullptr, sums[1]},
                    {values[2], sums[2]},
                    {values[3], sums[3]},
                    {values[4], sums[4]},
                    shift_x,
                    shift_y};
  if (upstream) {
    require(transposed.size() == 2 && transposed[0].size() == parameters[0].size() &&
                transposed[1].size() == parameters[1].size(),
            "transposed matrix");
    sublayer.inner.transposed = transposed[0].data();
    sublayer.outer.transposed = transposed[1].data();
  }

  const Kernels& kernels = kernels_for(set);
  const Kernel kernel = attends ? (upstream ? kernels.attention_backward : kernels.attention)
                                : (upstream ? kernels.ffn_backward : kernels.ffn);
  const auto [across, down] = windows_of(sublayer);
  const Index tiles =
      attends ? Index(batch) * across * down : (Index(batch) * height * width + kTile - 1) / kTile;
  struct alignas(64) Line {
    float values[16];
  };
  const std::unique_ptr<Line[]> scratch(new Line[scratch_size(channels) / 16]);
  const nb::gil_scoped_release unlocked;
  for (Index tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
    kernel(sublayer, tile, reinterpret_cast<float*>(scratch.get()));
  }
}

}  // namespace
}  // namespace relume::renderer_backward

NB_MODULE(_renderer_backward, module) {
  using namespace relume;
  using namespace nb::literals;
  module.def("run", renderer_backward::run, "set"_a, "x"_a, "result"_a.noconvert(), "parameters"_a,
             "shift_x"_a, "shift_y"_a, "part"_a, "parts"_a, "upstream"_a.none(), "transposed"_a,
             "gradients"_a.noconvert());
}
