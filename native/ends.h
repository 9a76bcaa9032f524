// The two ends of a block: fetching a tile (adapter, merge) and leaving it (pool, head).
#pragma once

#include "lanes.h"

namespace relume {
namespace {

// Calls take(n, t, panel) with the block's unrounded input for quad q, t counting within the quad.
template <class Take>
INLINE void read_quad(const Job& job, const Tile& tile, int q, Take take) {
  const Block& block = *job.block;
  const int width = block.width, x = tile.x[q], y = tile.y[q];
  const Entry entry = block.entry;
  const Unit* own = quad_at(job.level, x, y, width / kPack);
  const Unit* coarse = nullptr;  // FP32 after the product of an up entry, else operands
  if (entry != Entry::none) {
    coarse = quad_at(job.coarse, x / 2, y / 2, entry == Entry::up ? width : width / kPack);
  }
  for (int n = 0; n < width; n += kPanel) {
    for (int t = 0; t < kQuad; t += kWidth) {
      Panel panel;
      load_operand(own + t, kQuad, n, panel);
      if (entry == Entry::up) {
        UNROLL for (int j = 0; j < kPanel; ++j) {
          const F below = repeat_2x2(coarse + (n + j) * kQuad, corner(x, y), t);
          panel[j] = panel[j] * block.skip_scale[n + j] + below;
        }
      } else if (entry == Entry::merge) {
        UNROLL for (int j = 0; j < kPanel; ++j) {
          const F below = repeat_2x2(coarse + (n + j) / kPack * kQuad, corner(x, y), t);
          panel[j] =
              panel[j] * block.skip_scale[n + j] + unpack(below, j % kPack) * block.up_scale[n + j];
        }
      }
      take(n, t, panel);
    }
  }
}

// Fills scratch.x with the tile's input, and scratch.sum with the FFN's skip path.
template <bool kFp8>
void enter(const Job& job, const Tile& tile, const Scratch& scratch) {
  const Block& block = *job.block;
  const ToResidual<kFp8> to_ffn{scratch.x, scratch.sum, block.ffn_skip, block.wide_residual};
  if (block.entry == Entry::adapter) {
    window_lanes(job, tile, scratch.work);
    const int rows = kLanes * block.patch * block.patch;
    product<false>(scratch.work, rows, Packed{block.adapter}, block.width, FromZero{}, to_ffn);
    return;
  }
  for (int q = 0; q < 4; ++q) {
    if (!tile.inside[q]) {
      // With no biases a zero token stays zero up to its keys and values, as the borders need.
      for (int n = 0; n < block.width; n += kPanel) {
        for (int t = 0; t < kQuad; t += kWidth) {
          Panel zero{};
          to_ffn(n, q * kQuad + t, zero);
        }
      }
    } else if (block.entry == Entry::none) {
      const ToResidual<false> already_rounded{scratch.x, scratch.sum, block.ffn_skip, true};
      read_quad(job, tile, q, [=](int n, int t, Panel& panel) INLINED {
        already_rounded(n, q * kQuad + t, panel);
      });
    } else {
      read_quad(job, tile, q,
                [=](int n, int t, Panel& panel) INLINED { to_ffn(n, q * kQuad + t, panel); });
    }
  }
}

// Writes the means of 2x2 tokens of the FP32 tile z to the coarse grid.
template <bool kFp8>
void pool(const Job& job, const Tile& tile, const float* z, Unit* work) {
  const auto add_pairs = []<int kRun>(F a, F b) INLINED {
    return alternate<kRun, 0>(a, b) + alternate<kRun, 1>(a, b);
  };
  const int width = job.block->width;
  for (int n = 0; n < width; n += kPanel) {
    for (int t = 0; t < kQuad; t += kWidth) {  // four results per quad, in rows of two
      Panel panel;
      UNROLL for (int j = 0; j < kPanel; ++j) {
        const float* p = z + (n + j) * kTile + 4 * t;
        const F first = add_pairs.template operator()<1>(load(p), load(p + kWidth));
        const F second =
            add_pairs.template operator()<1>(load(p + 2 * kWidth), load(p + 3 * kWidth));
        panel[j] = add_pairs.template operator()<2>(first, second) * 0.25f;
      }
      store_operand<kFp8>(work + t, kQuad, n, panel);
    }
  }
  for (int q = 0; q < 4; ++q) {
    if (!tile.inside[q]) continue;
    const int x = tile.x[q], y = tile.y[q];
    Unit* to = quad_at(job.coarse, x / 2, y / 2, width / kPack) + corner(x, y);
    for (int row = 0; row < width / kPack; ++row) {
      __builtin_memcpy(to + row * kQuad, work + row * kQuad + 4 * q, 8);
      __builtin_memcpy(to + row * kQuad + 4, work + row * kQuad + 4 * q + 2, 8);
    }
  }
}

inline void write_head(const Job& job, const Tile& tile, const float* z, float* work) {
  const Block& block = *job.block;
  const int patch = block.patch, pixels = patch * patch;
  product<false>(z, block.width, Packed{block.head}, kHeadValues * pixels, FromZero{},
                 ToFloat{work});
  const Index field_width = Index(job.level.columns) * 4 * patch;
  for (int t = 0; t < kTile; ++t) {
    const int q = t / kQuad;
    if (!tile.inside[q]) continue;
    const int x = (tile.x[q] * 4 + t % 4) * patch, y = (tile.y[q] * 4 + t / 4 % 4) * patch;
    const float* from = work + t;
    for (int row = 0; row < patch; ++row) {
      float* to = job.head + ((y + row) * field_width + x) * kHeadValues;
      for (int i = 0; i < patch * kHeadValues; ++i, from += kTile) to[i] = *from;
    }
  }
}

// Projects the heads' outputs onto the residual `sum`, and hands the block's result on.
template <bool kFp8>
void leave(const Job& job, const Tile& tile, float* sum, const Scratch& scratch) {
  const Block& block = *job.block;
  const int width = block.width, rows = width / kPack;
  const Packed projection{block.projection};
  if (block.exit == Exit::head) {
    product(scratch.mixed, rows, projection, width, From{sum}, ToFloat{sum});
    write_head(job, tile, sum, scratch.work);
    return;
  }
  Unit* quads[4];
  for (int q = 0; q < 4; ++q) {  // results for quads outside the level go where nobody reads them
    quads[q] = tile.inside[q] ? quad_at(job.level, tile.x[q], tile.y[q], rows) : scratch.grouped;
  }
  const bool pools = block.exit != Exit::none;
  product(scratch.mixed, rows, projection, width, From{sum}, [&](int n, int t, Panel& z) INLINED {
    if (pools) ToFloat{sum}(n, t, z);
    store_operand<kFp8>(quads[t / kQuad] + t % kQuad, kQuad, n, z);
  });
  if (pools) pool<kFp8>(job, tile, sum, scratch.grouped);
}

}  // namespace
}  // namespace relume
