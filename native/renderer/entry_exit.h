// A block's entry step (patch embedding, skip merge) and its exit step (pool, head).
#pragma once

#include "inputs.h"

namespace relume {
namespace {

// Calls take(n, t, panel) with the block's unrounded input for quad q, t counting within the quad.
template <bool kFp8, class Take>
INLINE void read_quad(const Job& job, const Tile& tile, int q, Take take) {
  const Block& block = *job.block;
  const int width = block.width, x = tile.x[q], y = tile.y[q];
  const Entry entry = block.entry;
  const int rows = width / kLevelPack<kFp8>;
  const Unit* own = quad_at(job.level, x, y, rows);
  const Unit* coarse = nullptr;  // FP32 after the GEMM of an up entry, else a level
  if (entry != Entry::none) {
    coarse = quad_at(job.coarse, x / 2, y / 2, entry == Entry::up ? width : rows);
  }
  for (int n = 0; n < width; n += kPanel) {
    for (int t = 0; t < kQuad; t += kWidth) {
      Panel panel;
      load_level<kFp8>(own + t, n, panel);
      if (entry == Entry::up) {
        UNROLL for (int j = 0; j < kPanel; ++j) {
          const F below = repeat_2x2(coarse + (n + j) * kQuad, corner(x, y), t);
          panel[j] = panel[j] * block.skip_scale[n + j] + below;
        }
      } else if (entry == Entry::merge) {
        Panel below;
        read_level<kFp8>(
            n, below, [=](Index row) INLINED { return repeat_2x2(coarse + row, corner(x, y), t); });
        UNROLL for (int j = 0; j < kPanel; ++j) {
          panel[j] = panel[j] * block.skip_scale[n + j] + below[j] * block.up_scale[n + j];
        }
      }
      take(n, t, panel);
    }
  }
}

// Fills scratch.x with the tile's input, and scratch.sum with the FFN's skip path.
template <bool kFp8>
[[gnu::noinline]] void enter(const Job& job, const Tile& tile, const Scratch& scratch) {
  const Block& block = *job.block;
  const ToResidual<kFp8> to_ffn{scratch.x, scratch.sum, block.ffn_skip, block.wide_residual};
  if (block.entry == Entry::adapter) {
    window_input(job, tile, scratch.work);
    const int rows = kInputChannels * block.patch * block.patch;
    gemm<false>(scratch.work, rows, Packed{block.patch_embedding, rows}, block.width, FromZero{},
                to_ffn);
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
      read_quad<kFp8>(job, tile, q, [=](int n, int t, Panel& panel) INLINED {
        already_rounded(n, q * kQuad + t, panel);
      });
    } else {
      read_quad<kFp8>(job, tile, q,
                      [=](int n, int t, Panel& panel) INLINED { to_ffn(n, q * kQuad + t, panel); });
    }
  }
}

template <bool kFp8>
INLINE Unit* channels_at(const Job& job, const Grid& grid, int x, int y, Span span) {
  constexpr int kPerUnit = kLevelPack<kFp8>;
  return quad_at(grid, x, y, job.block->width / kPerUnit) + span.first / kPerUnit * kQuad;
}

// Writes the means of 2x2 tokens of z, the FP32 rows of the channels in `span`, to the coarse grid.
template <bool kFp8>
void pool(const Job& job, const Tile& tile, Span span, const float* z, Unit* work) {
  const auto add_pairs = []<int kRun>(F a, F b) INLINED {
    return alternate<kRun, 0>(a, b) + alternate<kRun, 1>(a, b);
  };
  for (int n = 0; n < span.count; n += kPanel) {
    for (int t = 0; t < kQuad; t += kWidth) {  // four results per quad, in rows of two
      Panel panel;
      UNROLL for (int j = 0; j < kPanel; ++j) {
        const float* p = z + (n + j) * kTile + 4 * t;
        const F first = add_pairs.template operator()<1>(load(p), load(p + kWidth));
        const F second =
            add_pairs.template operator()<1>(load(p + 2 * kWidth), load(p + 3 * kWidth));
        panel[j] = add_pairs.template operator()<2>(first, second) * 0.25f;
      }
      store_level<kFp8>(work + t, n, panel);
    }
  }
  for (int q = 0; q < 4; ++q) {
    if (!tile.inside[q]) continue;
    const int x = tile.x[q], y = tile.y[q];
    Unit* to = channels_at<kFp8>(job, job.coarse, x / 2, y / 2, span) + corner(x, y);
    for (int row = 0; row < span.count / kLevelPack<kFp8>; ++row) {
      __builtin_memcpy(to + row * kQuad, work + row * kQuad + 4 * q, 8);
      __builtin_memcpy(to + row * kQuad + 4, work + row * kQuad + 4 * q + 2, 8);
    }
  }
}

[[gnu::noinline]] inline void write_head(const Job& job, const Tile& tile, const Scratch& scratch) {
  float* work = scratch.work;
  const Block& block = *job.block;
  const int patch = block.patch, pixels = patch * patch;
  gemm<false>(scratch.sum, block.width, Packed{block.head, block.width}, kHeadValues * pixels,
              FromZero{}, ToFloat{work});
  const Index padded_width = Index(job.level.columns) * 4 * patch;
  for (int t = 0; t < kTile; ++t) {
    const int q = t / kQuad;
    if (!tile.inside[q]) continue;
    const int x = (tile.x[q] * 4 + t % 4) * patch, y = (tile.y[q] * 4 + t / 4 % 4) * patch;
    const float* from = work + t;
    for (int row = 0; row < patch; ++row) {
      float* to = job.head + ((y + row) * padded_width + x) * kHeadValues;
      for (int i = 0; i < patch * kHeadValues; ++i, from += kTile) to[i] = *from;
    }
  }
}

// Projects the heads' outputs onto the residual stream, and hands on the channels in `span`.
// The last block's stay in scratch.sum, for `write_head`.
template <bool kFp8>
[[gnu::noinline]] void leave(const Job& job, const Tile& tile, Matrix w, Span span,
                             const Scratch& scratch) {
  float* sum = scratch.sum + span.first * kTile;
  if (job.block->exit == Exit::head) return accumulate(scratch.mixed, w.rows, w, span.count, sum);
  Unit* spare = rows_from(scratch.grouped, span.first);
  Unit* quads[4];
  for (int q = 0; q < 4; ++q) {  // results for quads outside the level go where nobody reads them
    quads[q] =
        tile.inside[q] ? channels_at<kFp8>(job, job.level, tile.x[q], tile.y[q], span) : spare;
  }
  const bool pools = job.block->exit != Exit::none;
  gemm(scratch.mixed, w.rows, w, span.count, From{sum}, [&](int n, int t, Panel& z) INLINED {
    if (pools) ToFloat{sum}(n, t, z);
    store_level<kFp8>(quads[t / kQuad] + t % kQuad, n, z);
  });
  if (pools) pool<kFp8>(job, tile, span, sum, spare);
}

}  // namespace
}  // namespace relume
