// The renderer's entry points. Compiled once per instruction set, which RELUME_ISA names.
// A tile's result never depends on which thread makes it.
#include "../isa.h"
#include "passes.h"
#include "steps.h"

namespace relume {
namespace {

// Takes one window through a whole block.
template <bool kFp8>
void window(const Job& job, int index, Unit* memory) {
  [[maybe_unused]] const MatrixRegisters registers;
  const Block& block = *job.block;
  const Tile tile = Tile::window(job, index);
  const Scratch scratch(memory, memory + kFixedScratchRows * kTile, block.width);
  const Span all{0, block.width};
  Weights weights;
  enter<kFp8>(job, tile, scratch);
  feed_forward<kFp8>(block, scratch);
  for (int h = 0; h < block.width / kHeadWidth; ++h) {
    window_head<kFp8>(block, h, head_matrices(block, h, weights), scratch);
  }
  leave<kFp8>(job, tile, weights.columns(block.projection, block.width, all), all, scratch);
  if (block.exit == Exit::head) write_head(job, tile, scratch);
}

template <bool kFp8>
void bridge(const Job& job, int index, Unit*) {
  const Tile tile = Tile::run(job.level, index);
  for (int q = 0; q < 4 && tile.inside[q]; ++q) {
    Unit* quad = quad_at(job.level, tile.x[q], tile.y[q], job.block->width / kLevelPack<kFp8>);
    read_quad<kFp8>(job, tile, q, [=](int n, int t, Panel& panel) INLINED {
      store_level<kFp8>(quad + t, n, panel);
    });
  }
}

template <bool kFp8>
void linear(const Linear& job, int index, Unit* x) {
  [[maybe_unused]] const MatrixRegisters registers;
  const Index input_rows = job.inputs / kLevelPack<kFp8>;
  const Index output_rows = job.to_level ? job.outputs / kLevelPack<kFp8> : job.outputs;
  const int rows = job.inputs / kPack;
  Unit* quads[4];
  for (int q = 0; q < 4; ++q) {
    const bool inside = 4 * index + q < job.quads;
    const Index quad = 4 * index + (inside ? q : 0);  // a spare quad repeats one, and is dropped
    quads[q] = inside ? job.output + quad * output_rows * kQuad : x + rows * kTile;
    for (int n = 0; n < job.inputs; n += kPanel) {
      for (int t = 0; t < kQuad; t += kWidth) {
        Panel panel;
        load_level<kFp8>(job.input + quad * input_rows * kQuad + t, n, panel);
        store_packed<true>(x + q * kQuad + t, kTile, n, panel);
      }
    }
  }
  gemm(x, rows, Packed{job.weights, rows}, job.outputs, FromZero{},
       [&](int n, int t, Panel& panel) INLINED {
         Unit* to = quads[t / kQuad] + t % kQuad;
         if (job.to_level) {
           store_level<kFp8>(to, n, panel);
         } else {
           UNROLL for (int j = 0; j < kPanel; ++j) store(to + (n + j) * kQuad, panel[j]);
         }
       });
}

template <bool kFp8>
constexpr Kernels kKernels{kLevelPack<kFp8>, window<kFp8>, bridge<kFp8>, step<kFp8>, linear<kFp8>};

}  // namespace

namespace upscaler {
extern const Kernels RELUME_ISA;
}
#if defined(RELUME_INT8)
constexpr const upscaler::Kernels* kUpscaler = nullptr;
#else
constexpr const upscaler::Kernels* kUpscaler = &upscaler::RELUME_ISA;
#endif

// An int8 build has no fp8, and its float kernels stand in that place too.
#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)
extern const InstructionSet RELUME_ISA{
    NAME_OF(RELUME_ISA),    kPack, kByOutput, kByteWeight, kKernels<false>,
    kKernels<!kByteWeight>, kRows, kUpscaler};

}  // namespace relume
