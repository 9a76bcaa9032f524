// Which quads a tile covers, and the memory that it is worked in.
#pragma once

#include "storage.h"

namespace relume {
namespace {

struct Tile {
  int x[4], y[4];  // in quads
  bool inside[4];

  static Tile window(const Job& job, int index) {
    const Block& block = *job.block;
    const int across = (job.level.columns + block.shift_x + 1) / 2;
    Tile tile;
    for (int q = 0; q < 4; ++q) {
      const int x = tile.x[q] = index % across * 2 - block.shift_x + q % 2;
      const int y = tile.y[q] = index / across * 2 - block.shift_y + q / 2;
      tile.inside[q] = x >= 0 && y >= 0 && x < job.level.columns && y < job.level.rows;
    }
    return tile;
  }

  static Tile run(const Grid& grid, int index) {
    Tile tile;
    for (int q = 0; q < 4; ++q) {
      tile.x[q] = (4 * index + q) % grid.columns;
      tile.y[q] = (4 * index + q) / grid.columns;
      tile.inside[q] = tile.y[q] < grid.rows;
    }
    return tile;
  }
};

INLINE Unit* quad_at(const Grid& grid, int x, int y, int rows) {
  return grid.data + (Index(y) * grid.columns + x) * rows * kQuad;
}

// The offset in a coarse quad's row of the 2x2 tokens that fine quad (x, y) corresponds to.
INLINE int corner(int x, int y) { return y % 2 * 8 + x % 2 * 2; }

struct Scratch {
  float* sum;     // [C] FP32: the residual stream
  Unit* x;        // [C] operands: the input of the FFN, then of attention
  Unit* mixed;    // [C] operands: the outputs of the FFN's branches, then of the heads
  Unit* grouped;  // [C] operands: a split FFN's first GEMM
  Unit* wide;  // [4C] operands, between steps only: a dense FFN's hidden layer, then global heads
  Unit* work;  // kFixedScratchRows, reused by everything so that it stays in the nearest cache

  Scratch(Unit* work, Unit* values, int width) : work(work) {
    const Index operands = Index(width) / kPack * kTile;
    sum = values;
    x = sum + Index(width) * kTile;
    mixed = x + operands;
    grouped = mixed + operands;
    wide = grouped + operands;
  }
};

INLINE Unit* rows_from(Unit* operands, int channel) { return operands + channel / kPack * kTile; }

}  // namespace
}  // namespace relume
