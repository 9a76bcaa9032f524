// Taking a tile of windows from a level, through a block, to the next level.
//
// A level keeps each token's channels together, so a window may start anywhere and be mirrored.
// Tiles have tokens along the lanes, and are transposed on the way in and out.
#pragma once

#include "block.h"

namespace relume::upscaler {
namespace {

using Places = float* [kTile];

INLINE float* token(const Tokens& tokens, int x, int y) {
  return tokens.data + (Index(y) * tokens.width + x) * tokens.channels;
}

// Where the channels are no multiple of kWidth, the last vector overlaps the one before.
INLINE int vector_start(int n, int channels) {
  return n + kWidth <= channels ? n : channels - kWidth;
}

[[gnu::noinline]] void gather(const Places& from, int channels, float* rows) {
  for (int t = 0; t < kTile; t += kWidth) {
    for (int n = 0; n < channels; n += kWidth) {
      const int first = vector_start(n, channels);
      F v[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) v[i] = load(from[t + i] + first);
      transpose(v);
      UNROLL for (int i = 0; i < kWidth; ++i) store(rows + (first + i) * kTile + t, v[i]);
    }
  }
}

// Writes kWidth tokens, whose rows lie `stride` apart. A null place drops its token.
[[gnu::noinline]] void scatter(const float* rows, int stride, int channels, float* const* to,
                               const float* const* skips) {
  for (int n = 0; n < channels; n += kWidth) {
    const int first = vector_start(n, channels);
    F v[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) v[i] = load(rows + (first + i) * stride);
    transpose(v);
    UNROLL for (int i = 0; i < kWidth; ++i) {
      if (to[i]) store(to[i] + first, skips ? v[i] + load(skips[i] + first) : v[i]);
    }
  }
}

INLINE int mirror(int at, int length) {
  at = at < length ? at : 2 * length - 2 - at;
  return at < 0 ? -at : at;
}

// Four windows in reading order. Those past the last lie below the grid.
struct Windows {
  const Job& job;
  int left[4], top[4];

  Windows(const Job& job, int tile) : job(job) {
    const int across = (job.columns + 2 * job.shift_x) / kWindow;
    for (int q = 0; q < 4; ++q) {
      left[q] = (4 * tile + q) % across * kWindow - job.shift_x;
      top[q] = (4 * tile + q) / across * kWindow - job.shift_y;
    }
  }

  int x(int t) const { return left[t / kQuad] + t % kWindow; }
  int y(int t) const { return top[t / kQuad] + t % kQuad / kWindow; }

  // A token is `side` x `side` cells of the source or the target.
  void read(int side, int cell, float* rows) const {
    const Tokens& source = job.source;
    Places from;
    for (int t = 0; t < kTile; ++t) {
      const int row = y(t) < job.rows + job.shift_y ? mirror(y(t), job.rows) : 0;
      from[t] = token(source, mirror(side * mirror(x(t), job.columns) + cell % 2, source.width),
                      mirror(side * row + cell / 2, source.height));
    }
    gather(from, source.channels, rows);
  }

  void write(int side, int cell, const float* rows) const {
    const Tokens& target = job.target;
    Places to;
    const float* skips[kTile];
    for (int t = 0; t < kTile; ++t) {
      const int column = side * x(t) + cell % 2, row = side * y(t) + cell / 2;
      const bool inside = (column | row) >= 0 && column < target.width && row < target.height;
      to[t] = inside ? token(target, column, row) : nullptr;
      skips[t] = inside && job.skip ? job.skip + (to[t] - target.data) : nullptr;
    }
    for (int t = 0; t < kTile; t += kWidth)
      scatter(rows + t, kTile, target.channels, to + t, job.skip ? skips + t : nullptr);
  }
};

inline void enter(const Windows& windows, const Scratch& scratch) {
  const Block& block = *windows.job.block;
  if (!block.entry.weights) return windows.read(1, 0, scratch.sum);
  const int channels = windows.job.source.channels;
  const Packed w{block.entry.weights, 4 * channels / entry_pack(channels, kPack)};
  fill(block.entry.bias, block.width, scratch.sum);
  for (int cell = 0; cell < 4; ++cell) {
    windows.read(2, cell, scratch.x);
    if (entry_pack(channels, kPack) == kPack) {
      to_operands(scratch.x, channels);
      accumulate(scratch.x, channels, w.from_row(cell * channels / kPack), block.width,
                 scratch.sum);
    } else {
      gemm<false>(scratch.x, channels, w.from_row(cell * channels), block.width, From{scratch.sum},
                  ToFloat{scratch.sum});
    }
  }
  for (int i = 0; i < block.width * kTile; i += kWidth) {
    store(scratch.sum + i, limit(load(scratch.sum + i), 6.28318531f));
  }
}

inline void leave(const Windows& windows, const Scratch& scratch) {
  const Block& block = *windows.job.block;
  if (!block.exit.weights) return windows.write(1, 0, scratch.sum);
  const int channels = windows.job.target.channels;
  const Packed w = matrix(block.exit.weights, block.width);
  to_operands(scratch.sum, block.width);
  for (int cell = 0; cell < 4; ++cell) {
    fill(block.exit.bias + cell * channels, channels, scratch.x);
    accumulate(scratch.sum, block.width, w.from_output(cell * channels), channels, scratch.x);
    windows.write(2, cell, scratch.x);
  }
}

inline void run_block(const Job& job, int tile, Unit* memory) {
  [[maybe_unused]] const MatrixRegisters registers;
  const Block& block = *job.block;
  const Windows windows(job, tile);
  const Scratch scratch(memory);
  enter(windows, scratch);
  mix(block.attention, block.width, scratch);
  if (block.mixer.values) mix(block.mixer, block.width, scratch);
  perceptron(block, scratch);
  leave(windows, scratch);
}

}  // namespace
}  // namespace relume::upscaler
