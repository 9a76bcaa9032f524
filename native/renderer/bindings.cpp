// Python's view of the renderer: packing weights, and checking what a block is given.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstring>
#include <map>

#include "../common/arrays.h"
#include "../isa.h"
#include "runner.h"

namespace relume {
namespace {

using namespace nb::literals;

uint32_t bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// From [G, K, N] to [G, N / kPanel, K / pack, kPanel] units: the order in which `gemm` reads.
// By output, it is [G, N, K / pack] in the same room.
void pack_matrices(const Input& from, const Output& to, int pack, bool by_output) {
  require(from.ndim() == 3 && (pack == 1 || pack == 2), "matrix");
  const Index groups = from.shape(0), inputs = from.shape(1), outputs = from.shape(2);
  require(inputs % kInputChannels == 0 && outputs % kPanel == 0, "matrix");
  const Index rows = inputs / pack, strip = kInputChannels / pack;
  Unit* units = shaped(to, {groups, outputs / kPanel, rows, kPanel}, "packed matrix");
  const float* values = from.data();
  for (Index g = 0; g < groups; ++g, values += inputs * outputs, units += rows * outputs) {
    for (Index first = 0; first < rows; first += strip) {
      for (Index n = 0; n < outputs; n += kPanel) {
        for (Index row = first; row < first + strip; ++row) {
          const float* p = values + row * pack * outputs + n;
          uint32_t panel[kPanel];
          for (int j = 0; j < kPanel; ++j) {
            panel[j] =
                pack == 2 ? bf16(p[j]) | bf16(p[j + outputs]) << 16 : std::bit_cast<uint32_t>(p[j]);
          }
          for (int j = 0; j < kPanel; ++j) {
            std::memcpy(units + n * rows + (by_output ? j * rows + row : row * kPanel + j),
                        panel + j, 4);
          }
        }
      }
    }
  }
}

// One slice of outputs. Of each 32 units that `decompress` makes, units i and i + 16 share a word.
void codes_by_output(const uint8_t* codes, Index inputs, Index stride, Unit* units) {
  auto* bytes = reinterpret_cast<uint8_t*>(units);
  for (Index k = 0; k < inputs; k += 2) {
    for (Index n = 0; n < kSlice; ++n) {
      const size_t unit = (n * inputs + k) / 2;
      uint8_t* pair = bytes + unit / 32 * 64 + unit % 16 * 4 + unit / 16 % 2 * 2;
      pair[0] = codes[k * stride + n], pair[1] = codes[(k + 1) * stride + n];
    }
  }
}

// From E4M3 codes [G, K, N] to the compact form of the same, which `decompress` reads.
void pack_codes(ThreadPool& pool, const Array<const uint8_t>& from, const Output& to, int pack,
                bool by_output) {
  require(from.ndim() == 3 && (pack == 2 || (pack == 1 && !by_output)), "matrix");
  const Index groups = from.shape(0), inputs = from.shape(1), outputs = from.shape(2);
  require(inputs % kQuad == 0 && outputs % kSlice == 0, "matrix");
  const Index rows = inputs / kCodePack, slices = outputs / kSlice;
  Unit* units = shaped(to, {groups, outputs / kPanel, rows, kPanel}, "compact matrix");
  // Sixteen inputs make four rows. Byte j of row i is the input at i * pack + offsets[j].
  const int offsets[] = {0, pack == 1 ? 4 : 1, 8, pack == 1 ? 12 : 9};
  pool.run(int(groups * slices), [&](int task, int) {
    const Index g = task / slices, first = task % slices * kSlice;
    if (by_output) {
      return codes_by_output(from.data() + g * inputs * outputs + first, inputs, outputs,
                             units + (g * outputs + first) * rows);
    }
    for (Index row = 0; row < rows; ++row) {
      const Index input = g * inputs + row / 4 * kQuad + row % 4 * pack;
      uint32_t words[kSlice] = {};
      for (int j = 0; j < kCodePack; ++j) {
        const uint8_t* codes = from.data() + (input + offsets[j]) * outputs + first;
        for (int n = 0; n < kSlice; ++n) words[n] |= uint32_t(codes[n]) << 8 * j;
      }
      for (int n = 0; n < kSlice; n += kPanel) {
        std::memcpy(units + (g * outputs + first + n) * rows + row * kPanel, words + n, 4 * kPanel);
      }
    }
  });
}

// A block with its packed weights, which it keeps alive.
struct BoundBlock {
  Block block{};
  int pack;
  std::map<std::string, Input> weights;

  BoundBlock(Kind kind, Ffn ffn, Entry entry, Exit exit, int width, int patch, bool wide_residual,
             int shift_x, int shift_y, int pack, Storage storage,
             std::map<std::string, Input> arrays)
      : pack(pack), weights(std::move(arrays)) {
    require(width > 0 && width % kHeadWidth == 0 && (patch == 1 || patch == 2), "block");
    require((shift_x | shift_y | 1) == 1 && (pack == 1 || pack == 2), "block");
    const auto floats = [&](const char* name, Index inputs, Index outputs) {
      return shaped(weights.at(name), {1, outputs / kPanel, inputs, kPanel}, name);
    };
    const auto matrices = [&](const char* name, Index count, Index inputs, Index outputs) {
      const Index rows = storage == Storage::bytes
                             ? inputs / kBytePack + 1
                             : inputs / (storage == Storage::codes ? kCodePack : pack);
      return shaped(weights.at(name), {count, outputs / kPanel, rows, kPanel}, name);
    };
    const auto scales = [&](const char* name) { return shaped(weights.at(name), {width}, name); };
    Block& b = block;
    b.kind = kind, b.ffn = ffn, b.entry = entry, b.exit = exit;
    b.width = width, b.patch = patch, b.shift_x = shift_x, b.shift_y = shift_y;
    b.wide_residual = wide_residual, b.storage = storage;
    const int heads = width / kHeadWidth, pixels = patch * patch;
    if (entry == Entry::adapter)
      b.patch_embedding = floats("adapter", kInputChannels * pixels, width);
    if (entry == Entry::up || entry == Entry::merge) b.skip_scale = scales("skip_scale");
    if (entry == Entry::merge) b.up_scale = scales("up_scale");
    if (exit == Exit::head) b.head = floats("head", width, kHeadValues * pixels);
    if (kind == Kind::bridge) return;

    const bool dense = ffn == Ffn::dense, split = ffn == Ffn::split;
    const int branch = dense ? width : split ? 2 * kSlice : kSlice;
    require(width % branch == 0, "block");
    b.groups = width / branch, b.hidden = 4 * branch;
    b.w1 = matrices("w1", b.groups, split ? branch : width, b.hidden);
    b.w2 = matrices("w2", b.groups, b.hidden, branch);
    if (split) b.w0 = matrices("w0", 1, width, width);
    if (!dense) b.w3 = matrices("w3", 1, width, width);
    b.qkv = matrices("qkv", 1, width, 3 * width);
    b.projection = matrices("projection", 1, width, width);
    b.ffn_skip = scales("ffn_skip");
    b.attention_skip = scales("attention_skip");
    b.head_scale = shaped(weights.at("head_scale"), {heads}, "head_scale");
    if (kind == Kind::window)
      b.position_bias = shaped(weights.at("prior"), {heads, kTile, kTile}, "prior");
  }
};

struct BoundFrame {
  Frame frame;
  std::optional<Input> arrays[4];

  BoundFrame(const Input& colour, const std::optional<Input>& history,
             const std::optional<Input>& confidence, const std::optional<Input>& mask, float tone,
             float structure, uint32_t counter, int style, bool auto_mask, float skin,
             int mask_blend)
      : arrays{colour, history, confidence, mask} {
    require(colour.ndim() == 3 && colour.size() > 0, "colour");
    require(mask_blend >= 0 && mask_blend <= int(MaskBlend::greatest), "mask_blend");
    const int height = int(colour.shape(0)), width = int(colour.shape(1));
    frame = {shaped(colour, {height, width, 3}, "colour"),
             shaped(history, {height, width, 3}, "history"),
             shaped(confidence, {height, width}, "confidence"),
             shaped(mask, {height, width, 3}, "mask"),
             width,
             height,
             tone,
             structure,
             counter,
             style,
             auto_mask && (!mask || mask_blend),
             skin >= 0 ? skin : structure,
             mask ? MaskBlend(mask_blend) : MaskBlend::none};
  }
};

Grid grid_of(const Output& array, Index rows, const char* name) {
  require(array.ndim() == 4 && array.size() > 0, name);
  const int height = int(array.shape(0)), width = int(array.shape(1));
  return {shaped(array, {height, width, rows, kQuad}, name), width, height};
}

void run_block(Runner& runner, ThreadPool& pool, const BoundBlock& bound, const Output& level,
               const std::optional<Output>& coarse, const std::optional<Input>& input,
               const BoundFrame* frame, const std::optional<Output>& head) {
  const Block& block = bound.block;
  const int rows = block.width / runner.kernels.level_pack;
  require(bound.pack == runner.pack && (block.storage == Storage::bytes) == runner.bytes, "block");
  Job job{&block, grid_of(level, rows, "level"), {}, nullptr, nullptr, nullptr, nullptr, 0};
  const int across = job.level.columns, down = job.level.rows, side = 4 * block.patch;
  if (block.entry == Entry::up || block.entry == Entry::merge || block.exit == Exit::pool ||
      block.exit == Exit::down) {
    require(coarse.has_value(), "coarse");
    job.coarse = grid_of(*coarse, block.entry == Entry::up ? block.width : rows, "coarse");
    require(2 * job.coarse.columns >= across && 2 * job.coarse.rows >= down, "coarse");
  }
  if (block.entry == Entry::adapter && frame) {
    job.frame = &frame->frame;
  } else if (block.entry == Entry::adapter) {
    job.input = shaped(input, {down * side, across * side, kInputChannels}, "input");
    require(job.input, "input");
  }
  if (block.exit == Exit::head) {
    require(head.has_value(), "head");
    job.head = shaped(*head, {down * side, across * side, kHeadValues}, "head");
  }
  runner.run(pool, job);
}

void run_linear(Runner& runner, ThreadPool& pool, const Input& weights, const Output& from,
                const Output& to, bool to_level) {
  require(weights.ndim() == 4 && weights.size() > 0, "matrix");
  const int outputs = int(weights.shape(1)) * kPanel, rows = int(weights.shape(2));
  const int inputs = rows * runner.pack, level_pack = runner.kernels.level_pack;
  require(inputs % kSlice == 0 && outputs % kSlice == 0, "matrix");
  const Grid input = grid_of(from, inputs / level_pack, "input");
  const Index output_rows = to_level ? outputs / level_pack : outputs;
  runner.run(pool,
             Linear{input.data, shaped(weights, {1, outputs / kPanel, rows, kPanel}, "matrix"),
                    shaped(to, {input.rows, input.columns, output_rows, kQuad}, "output"),
                    input.rows * input.columns, inputs, outputs, to_level});
}

}  // namespace

void bind_renderer(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::enum_<Kind>(m, "Kind")
      .value("window", Kind::window)
      .value("global", Kind::global)
      .value("bridge", Kind::bridge);
  nb::enum_<Ffn>(m, "Ffn")
      .value("dense", Ffn::dense)
      .value("expert", Ffn::expert)
      .value("split", Ffn::split);
  nb::enum_<Entry>(m, "Entry")
      .value("none", Entry::none)
      .value("adapter", Entry::adapter)
      .value("up", Entry::up)
      .value("merge", Entry::merge);
  nb::enum_<Exit>(m, "Exit")
      .value("none", Exit::none)
      .value("pool", Exit::pool)
      .value("down", Exit::down)
      .value("head", Exit::head);
  nb::enum_<Storage>(m, "Storage")
      .value("operands", Storage::operands)
      .value("codes", Storage::codes)
      .value("bytes", Storage::bytes);

  nb::class_<InstructionSet>(m, "InstructionSet")
      .def_ro("name", &InstructionSet::name)
      .def_ro("pack", &InstructionSet::pack)
      .def_ro("by_output", &InstructionSet::by_output)
      .def_ro("byte_weight", &InstructionSet::byte_weight);
  m.def("int8_twin", int8_twin, nb::rv_policy::copy);
  m.def("usable_instruction_sets", usable_instruction_sets, nb::rv_policy::copy);
  m.attr("PANEL") = kPanel;
  m.attr("BYTE_PACK") = kBytePack;
  m.attr("CODE_PACK") = kCodePack;
  m.def("pack_codes", pack_codes, "pool"_a, "codes"_a, "packed"_a.noconvert(), "pack"_a,
        "by_output"_a, unlocked);
  m.def("pack_matrices", pack_matrices, "source"_a, "packed"_a.noconvert(), "pack"_a, "by_output"_a,
        unlocked);

  nb::class_<BoundBlock>(m, "Block")
      .def(nb::init<Kind, Ffn, Entry, Exit, int, int, bool, int, int, int, Storage,
                    std::map<std::string, Input>>());
  using Optional = const std::optional<Input>&;
  nb::class_<BoundFrame>(m, "Frame")
      .def(nb::init<const Input&, Optional, Optional, Optional, float, float, uint32_t, int, bool,
                    float, int>(),
           "colour"_a, "history"_a.none(), "confidence"_a.none(), "mask"_a.none(), "tone"_a,
           "structure"_a, "counter"_a, "style"_a, "auto_mask"_a, "skin"_a, "mask_blend"_a);
  nb::class_<Runner>(m, "Runner")
      .def(nb::init<const InstructionSet&, bool>())
      .def("block", run_block, "pool"_a, "block"_a, "level"_a.noconvert(),
           "coarse"_a.noconvert().none(), "input"_a.none(), "frame"_a.none(),
           "head"_a.noconvert().none(), unlocked)
      .def("linear", run_linear, "pool"_a, "weights"_a, "source"_a.noconvert(),
           "result"_a.noconvert(), "to_level"_a, unlocked);
}

}  // namespace relume
