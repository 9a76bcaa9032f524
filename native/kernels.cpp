// Each kind of block, taking one tile from its input to its output. Compiled once per instruction
// set, which RELUME_ISA names. A tile's result never depends on which thread makes it.
#include "attention.h"
#include "ends.h"
#include "ffn.h"

namespace relume {
namespace {

template <bool kFp8>
void window(const Job& job, int index, Unit* memory) {
  const Block& block = *job.block;
  const Tile tile = Tile::window(job, index);
  const Scratch scratch(memory, block.width);
  enter<kFp8>(job, tile, scratch);
  feed_forward<kFp8>(block, scratch);
  const Head head{scratch.work + kTile * kTile};
  for (int h = 0; h < block.width / kHeadWidth; ++h) {
    project_head<kFp8>(block, h, scratch.x, head, scratch.work);
    const float* prior = block.prior + h * kTile * kTile;
    window_attention<kFp8>(head, prior, scratch.work, scratch.mixed + h * kHeadUnits);
  }
  leave<kFp8>(job, tile, scratch.sum, scratch);
}

template <bool kFp8>
void bridge(const Job& job, int index, Unit*) {
  const Tile tile = Tile::run(job.level, index);
  for (int q = 0; q < 4 && tile.inside[q]; ++q) {
    Unit* quad = quad_at(job.level, tile.x[q], tile.y[q], job.block->width / kPack);
    read_quad(job, tile, q, [=](int n, int t, Panel& panel) INLINED {
      store_operand<kFp8>(quad + t, kQuad, n, panel);
    });
  }
}

// A global block's workspace holds, for each tile, its residual and then each of its heads.
struct Workspace {
  Unit* data;
  Index width, stride = (width + 3 * width / kPack) * kTile;

  float* sum(int tile) const { return data + tile * stride; }
  Unit* head(int tile, int h) const { return sum(tile) + width * kTile + h * 3 * kHeadUnits; }
};

template <bool kFp8>
void global_keys(const Job& job, int index, Unit* memory) {
  const Block& block = *job.block;
  const Workspace workspace{job.workspace, block.width};
  Scratch scratch(memory, block.width);
  scratch.sum = workspace.sum(index);
  enter<kFp8>(job, Tile::run(job.level, index), scratch);
  feed_forward<kFp8>(block, scratch);
  for (int h = 0; h < block.width / kHeadWidth; ++h) {
    project_head<kFp8>(block, h, scratch.x, Head{workspace.head(index, h)}, scratch.work);
  }
}

template <bool kFp8>
void global_queries(const Job& job, int index, Unit* memory) {
  const int width = job.block->width, tokens = job.level.columns * job.level.rows * kQuad;
  const Workspace workspace{job.workspace, width};
  const Scratch scratch(memory, width);
  for (int h = 0; h < width / kHeadWidth; ++h) {
    global_attention<kFp8>(workspace.head(index, h), workspace.head(0, h), workspace.stride, tokens,
                           scratch.work, scratch.mixed + h * kHeadUnits);
  }
  leave<kFp8>(job, Tile::run(job.level, index), workspace.sum(index), scratch);
}

template <bool kFp8>
void linear(const Linear& job, int index, Unit* x) {
  const int rows = job.inputs / kPack,
            output_rows = job.operand ? job.outputs / kPack : job.outputs;
  Unit* quads[4];
  for (int q = 0; q < 4; ++q) {
    const bool inside = 4 * index + q < job.quads;
    const Index quad =
        inside ? 4 * index + q : 0;  // a spare quad repeats the first, and is dropped
    quads[q] = inside ? job.output + quad * output_rows * kQuad : x + rows * kTile;
    for (int row = 0; row < rows; ++row) {
      __builtin_memcpy(x + row * kTile + q * kQuad, job.input + (quad * rows + row) * kQuad,
                       4 * kQuad);
    }
  }
  product(x, rows, Packed{job.weights}, job.outputs, FromZero{},
          [&](int n, int t, Panel& panel) INLINED {
            Unit* to = quads[t / kQuad] + t % kQuad;
            if (job.operand) {
              store_operand<kFp8>(to, kQuad, n, panel);
            } else {
              UNROLL for (int j = 0; j < kPanel; ++j) store(to + (n + j) * kQuad, panel[j]);
            }
          });
}

template <bool kFp8>
constexpr Kernels kKernels{window<kFp8>, bridge<kFp8>, global_keys<kFp8>, global_queries<kFp8>,
                           linear<kFp8>};

}  // namespace

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)
extern const InstructionSet RELUME_ISA{NAME_OF(RELUME_ISA), kPack, kKernels<false>, kKernels<true>};

}  // namespace relume
