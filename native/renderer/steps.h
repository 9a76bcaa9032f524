// A block in steps, each of which splits by channel as well as by tile. This keeps many cores busy
// on a level of few tiles, and lets a slice of a large matrix serve many tiles while it is in
// cache. Every sum runs in the order that it has in a fused window, so the results are equal.
#pragma once

#include "attention.h"
#include "entry_exit.h"
#include "ffn.h"

namespace relume {
namespace {

// Where a tile's values wait between steps.
INLINE Scratch held(const Job& job, int tile, Unit* work) {
  const Index units = held_rows(*job.block, kPack) * kTile;
  return Scratch(work, job.workspace + (tile - job.first_tile) * units, job.block->width);
}

INLINE Tile tile_of(const Job& job, int index) {
  return job.block->kind == Kind::window ? Tile::window(job, index) : Tile::run(job.level, index);
}

template <bool kFp8>
void step(const Job& job, Step which, int part, Span tiles, Unit* work) {
  [[maybe_unused]] const MatrixRegisters registers;
  const Block& block = *job.block;
  const int width = block.width;
  const bool dense = block.ffn == Ffn::dense;
  const Span slice{part * kSlice, kSlice};
  Weights weights{block.storage == Storage::codes ? work + kFixedScratchRows * kTile : nullptr};
  const auto each_tile = [&](auto visit) {
    for (int i = tiles.first; i < tiles.first + tiles.count; ++i) visit(i, held(job, i, work));
  };
  const auto head_of = [part](const Scratch& s) { return s.wide + part * 3 * kHeadUnits; };

  switch (which) {
    case Step::enter:
      return each_tile([&](int i, const Scratch& s) { enter<kFp8>(job, tile_of(job, i), s); });
    case Step::group: {
      const Matrix w = weights.columns(block.w0, width, slice);
      return each_tile([&](int, const Scratch& s) {
        multiply<kFp8>(s.x, w, kSlice, rows_from(s.grouped, slice.first));
      });
    }
    case Step::expand: {
      const Matrix w = weights.columns(block.w1, width, slice);
      return each_tile([&](int, const Scratch& s) {
        expand<kFp8>(s.x, w, kSlice, rows_from(s.wide, slice.first));
      });
    }
    case Step::branch: {
      const Branch branch(block, part, weights);
      return each_tile([&](int, const Scratch& s) { branch.run<kFp8>(block, s); });
    }
    case Step::contract: {
      const Matrix w = dense ? weights.columns(block.w2, block.hidden, slice)
                             : weights.columns(block.w3, width, slice);
      return each_tile([&](int, const Scratch& s) {
        contract<kFp8>(block, dense ? s.wide : s.mixed, w.rows, w, slice, s);
      });
    }
    case Step::heads: {
      const Matrix w = head_matrices(block, part, weights);
      return each_tile([&](int, const Scratch& s) {
        if (block.kind == Kind::window) return window_head<kFp8>(block, part, w, s);
        project_head<kFp8>(block, part, w, s.x, Head{head_of(s)}, work);
      });
    }
    case Step::attend: {
      const int tokens = job.level.columns * job.level.rows * kQuad;
      return each_tile([&](int, const Scratch& s) {
        global_attention<kFp8>(head_of(s), head_of(held(job, 0, work)),
                               held_rows(block, kPack) * kTile, tokens, work,
                               s.mixed + part * kHeadUnits);
      });
    }
    case Step::leave: {
      const Matrix w = weights.columns(block.projection, width, slice);
      return each_tile(
          [&](int i, const Scratch& s) { leave<kFp8>(job, tile_of(job, i), w, slice, s); });
    }
    case Step::head:
      return each_tile([&](int i, const Scratch& s) { write_head(job, tile_of(job, i), s); });
  }
}

}  // namespace
}  // namespace relume
