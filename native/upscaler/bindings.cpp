// Python's view of the upscaler's kernels: checking the arrays, and sharing the work among threads.
#include <nanobind/stl/pair.h>

#include <cmath>

#include "../common/aligned_buffer.h"
#include "../common/arrays.h"
#include "../common/thread_pool.h"
#include "../isa.h"
#include "contract.h"

namespace relume::upscaler {
namespace {

using namespace nb::literals;

// Named arrays, which are kept alive. They are never converted, so the kernels' writes reach them.
class Arrays {
 public:
  explicit Arrays(const nb::dict& arrays) : arrays_(arrays) {}

  bool has(const std::string& name) const { return arrays_.contains(name.c_str()); }

  float* get(const std::string& name, std::initializer_list<Index> shape) {
    return shaped(held_.emplace_back(nb::cast<Output>(arrays_[name.c_str()], false)), shape,
                  name.c_str());
  }

  const Unit* matrix(const std::string& name, int inputs, int outputs, int pack) {
    return get(name, {1, outputs / kPanel, inputs / pack, kPanel});
  }

  Linear linear(const std::string& name, int inputs, int outputs, int pack) {
    return {matrix(name + ".weight", inputs, outputs, pack), get(name + ".bias", {outputs})};
  }

  Planes planes(const std::string& name, int width, int height, int count) {
    const Index stride = stride_for(width);
    return {get(name, {height, count, stride}) + kMargin, width, height, count, stride};
  }

 private:
  nb::dict arrays_;
  std::vector<Output> held_;
};

struct BoundBlock {
  Arrays weights;
  int pack, inputs, outputs;  // the channels of the source and of the target
  Block block{};

  BoundBlock(int pack, int width, int heads, int inputs, int outputs, const nb::dict& arrays)
      : weights(arrays), pack(pack), inputs(inputs), outputs(outputs) {
    const auto fits = [](int n) { return n > 0 && n <= kWidest && n % kHeadWidth == 0; };
    const int inner = heads * kHeadWidth;
    require((pack == 1 || pack == 2) && fits(width) && fits(inner), "block");
    const auto mixer = [&](const std::string& name) {
      const auto matrix = [&](const char* part) {
        return weights.matrix(name + part, width, inner, pack);
      };
      const Linear out = weights.linear(name + ".out", inner, width, pack);
      return Mixer{
          heads,       name == "attention" ? matrix(".query") : nullptr,    matrix(".value"),
          out.weights, weights.get(name + ".table", {heads, kQuad, kQuad}), out.bias};
    };
    const bool enters = weights.has("entry.weight"), exits = weights.has("exit.weight");
    require(enters ? fits(inputs) || inputs == kInputs : inputs == width, "entry");
    require(exits ? fits(outputs) || outputs == kPredictions : outputs == width, "exit");
    block.width = width;
    if (enters) block.entry = weights.linear("entry", 4 * inputs, width, entry_pack(inputs, pack));
    block.attention = mixer("attention");
    if (weights.has("mixer.value")) block.mixer = mixer("mixer");
    block.up = weights.linear("mlp.up", width, 4 * width, pack);
    block.down = weights.linear("mlp.down", 4 * width, width, pack);
    if (exits) block.exit = weights.linear("exit", width, 4 * outputs, pack);
  }
};

struct BoundDetail {
  Arrays weights;
  int pack;
  Detail detail;

  BoundDetail(int pack, const nb::dict& arrays) : weights(arrays), pack(pack) {
    require(pack == 1 || pack == 2, "residual");
    detail = {weights.linear("first", kDetailInputs, kDetailWidth, pack),
              weights.linear("second", kDetailWidth, kDetailWidth, pack),
              weights.linear("last", kDetailInputs + kDetailWidth, kDetailOutputs, pack)};
  }
};

class BoundLines {
 public:
  // In double precision, like the reference: many fall where the filter's footprint jumps.
  Lines place(int render, int canvas, float jitter) {
    for (int i = 0; i < canvas + kMargin; ++i) {
      const double at = (std::min(i, canvas - 1) + 0.5) * render / canvas + jitter;
      middle_.push_back(int32_t(std::floor(at - 0.5)));
      under_.push_back(int32_t(std::floor(at)));
      fraction_.push_back(float(at - 0.5 - middle_.back()));
    }
    return {middle_.data(), under_.data(), fraction_.data()};
  }

 private:
  std::vector<int32_t> middle_, under_;
  std::vector<float> fraction_;
};

using Pair = std::pair<float, float>;

struct BoundFrame {
  Arrays buffers;
  std::optional<Input> given[3];
  BoundLines columns, rows;
  Frame frame{};

  BoundFrame(const Input& colour, const std::optional<Input>& motion,
             const std::optional<Input>& depth, std::pair<int, int> size, bool hdr, bool reset,
             Pair jitter, Pair old_jitter, float exposure, float old_exposure,
             const nb::dict& arrays)
      : buffers(arrays), given{colour, motion, depth} {
    constexpr int kLongest = 1 << 20;  // FP32 holds the centre of every pixel
    require(colour.ndim() == 3 && colour.size() > 0, "colour");
    const int height = int(colour.shape(0)), width = int(colour.shape(1));
    const auto [tall, wide] = size;
    require(tall >= height && wide >= width && (tall | wide) % 2 == 0 && (tall | wide) < kLongest,
            "size");
    const auto state = [&, across = wide / 2 * 3, down = tall / 2 * 3](const std::string& name,
                                                                       Pair shift, float gain) {
      require(std::abs(shift.first) <= 0.5f && std::abs(shift.second) <= 0.5f, "jitter");
      return State{buffers.planes(name + ".history", across, down, 3),
                   buffers.planes(name + ".reduced", (across + 1) / 2, (down + 1) / 2, 3),
                   buffers.planes(name + ".carried", width, height, kCarriedPlanes),
                   shift.first,
                   shift.second,
                   gain};
    };
    const auto tokens = [&](const char* name, int channels) {
      return Tokens{buffers.get(name, {height, width, channels}), width, height, channels};
    };
    frame.colour = shaped(colour, {height, width, 3}, "colour");
    frame.motion = shaped(motion, {height, width, 2}, "motion");
    frame.depth = shaped(depth, {height, width}, "depth");
    frame.hdr = hdr, frame.reset = reset;
    frame.old = state("old", old_jitter, old_exposure), frame.now = state("now", jitter, exposure);
    frame.across = columns.place(width, frame.now.history.width, jitter.first);
    frame.down = rows.place(height, frame.now.history.height, jitter.second);
    frame.inputs = tokens("inputs", kInputs),
    frame.predictions = tokens("predictions", kPredictions);
    frame.samples = buffers.planes("samples", width, height, kSamplePlanes);
    if (buffers.has("detail")) {
      frame.detail = buffers.planes("detail", kDetailScale * width, kDetailScale * height, 3);
    }
    frame.output = buffers.get("output", {tall, wide, 3});
  }
};

Tokens tokens_of(const Output& array, int channels, const char* name) {
  require(array.ndim() == 3 && array.size() > 0, name);
  const int height = int(array.shape(0)), width = int(array.shape(1));
  return {shaped(array, {height, width, channels}, name), width, height, channels};
}

// The stages of a frame, in order, on one instruction set. One caller at a time.
class Stages {
 public:
  explicit Stages(const InstructionSet& set) : pack_(set.pack), kernels_(set.upscaler) {
    require(kernels_, "instruction set");
  }

  // The mean that the exposure is found from.
  double brightness(ThreadPool& pool, const Input& colour) {
    require(colour.ndim() == 3 && colour.shape(2) == 3 && colour.size() > 0, "colour");
    const int height = int(colour.shape(0)), width = int(colour.shape(1));
    std::vector<float> sums(height);
    run(pool, height, row_scratch(width), [&](int y, float* scratch) {
      sums[y] = kernels_->brightness(colour.data() + 3 * Index(y) * width, width, scratch);
    });
    double total = 0;
    for (const float sum : sums) total += sum;
    return total / height / width;
  }

  void inputs(ThreadPool& pool, const BoundFrame& bound) {
    const Frame& frame = bound.frame;
    run(pool, frame.samples.height, row_scratch(frame.samples.width),
        [&](int y, float* scratch) { kernels_->inputs(frame, y, scratch); });
  }

  void block(ThreadPool& pool, const BoundBlock& bound, const Output& source, const Output& target,
             std::pair<int, int> grid, std::pair<int, int> shifts,
             const std::optional<Input>& skip) {
    const Block& block = bound.block;
    Job job{&block,
            tokens_of(source, bound.inputs, "source"),
            tokens_of(target, bound.outputs, "target"),
            grid.second,
            grid.first,
            shifts.second,
            shifts.first,
            nullptr};
    job.skip = shaped(skip, {job.target.height, job.target.width, bound.outputs}, "skip");
    const int in = block.entry.weights ? 2 : 1, out = block.exit.weights ? 2 : 1;
    const auto windows = [&](int length, int shift, int from, int to) {
      // Mirroring once must reach the whole grid.
      require(length > 0 && length % kWindow == 0 && in * length < 2 * from && to <= out * length,
              "grid");
      require(shift == 0 || shift == kWindow / 2, "shift");
      return (length + 2 * shift) / kWindow;
    };
    require(bound.pack == pack_, "block");
    const int count = windows(job.columns, job.shift_x, job.source.width, job.target.width) *
                      windows(job.rows, job.shift_y, job.source.height, job.target.height);
    run(pool, (count + 3) / 4, kTileScratch,
        [&](int tile, Unit* scratch) { kernels_->block(job, tile, scratch); });
  }

  void head(ThreadPool& pool, const BoundFrame& bound, const BoundDetail* residual) {
    const Frame& frame = bound.frame;
    require(residual ? frame.detail.data && residual->pack == pack_ : !frame.detail.data,
            "residual");
    const Detail detail = residual ? residual->detail : Detail{};
    run(pool, frame.samples.height, kTileScratch,
        [&](int y, Unit* scratch) { kernels_->head(frame, detail, y, scratch); });
  }

  void canvas(ThreadPool& pool, const BoundFrame& bound) {
    const Planes& canvas = bound.frame.now.history;
    // Each band makes four rows twice, so they are as tall as sharing them out allows.
    const int band =
        kBandStep * std::clamp(canvas.height / (8 * kBandStep * pool.threads()), 4, 32);
    run(pool, (canvas.height + band - 1) / band, row_scratch(canvas.width),
        [&](int i, float* scratch) {
          kernels_->canvas(bound.frame, {i * band, std::min(band, canvas.height - i * band)},
                           scratch);
        });
  }

 private:
  static Index row_scratch(int width) { return kScratchRows * stride_for(width); }

  template <class Task>
  void run(ThreadPool& pool, int count, Index units, Task task) {
    Unit* scratch = scratch_.reserve(units * pool.threads());
    pool.run(count, [&](int index, int thread) { task(index, scratch + thread * units); });
  }

  const int pack_;
  const Kernels* const kernels_;
  AlignedBuffer scratch_;
};

void bind(nb::module_& m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  m.attr("PREDICTIONS") = kPredictions;
  m.attr("DETAIL_OUTPUTS") = kDetailOutputs;
  m.attr("SAMPLE_PLANES") = int(kSamplePlanes);
  m.attr("MARGIN") = kMargin;
  m.attr("EDGE") = kEdge;
  m.def("stride_for", stride_for);
  nb::class_<BoundBlock>(m, "UpscalerBlock")
      .def(nb::init<int, int, int, int, int, const nb::dict&>());
  nb::class_<BoundDetail>(m, "UpscalerDetail").def(nb::init<int, const nb::dict&>());
  using Optional = const std::optional<Input>&;
  nb::class_<BoundFrame>(m, "UpscalerFrame")
      .def(nb::init<const Input&, Optional, Optional, std::pair<int, int>, bool, bool, Pair, Pair,
                    float, float, const nb::dict&>(),
           "colour"_a, "motion"_a.none(), "depth"_a.none(), "size"_a, "hdr"_a, "reset"_a,
           "jitter"_a, "old_jitter"_a, "exposure"_a, "old_exposure"_a, "buffers"_a);
  nb::class_<Stages>(m, "UpscalerStages")
      .def(nb::init<const InstructionSet&>())
      .def("brightness", &Stages::brightness, unlocked)
      .def("inputs", &Stages::inputs, unlocked)
      .def("block", &Stages::block, "pool"_a, "block"_a, "source"_a.noconvert(),
           "target"_a.noconvert(), "grid"_a, "shifts"_a, "skip"_a.none(), unlocked)
      .def("head", &Stages::head, "pool"_a, "frame"_a, "detail"_a.none(), unlocked)
      .def("canvas", &Stages::canvas, unlocked);
}

}  // namespace
}  // namespace relume::upscaler

namespace relume {
void bind_upscaler(nb::module_& module) { upscaler::bind(module); }
}  // namespace relume
