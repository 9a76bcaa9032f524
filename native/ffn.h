// The feed-forward half of a block, for one tile.
#pragma once

#include "tile.h"

namespace relume {
namespace {

template <bool kFp8>
[[gnu::noinline]] void expand(const Unit* x, int rows, const Unit* w, int outputs, Unit* hidden) {
  product(x, rows, Packed{w}, outputs, FromZero{}, [=](int n, int t, Panel& panel) INLINED {
    UNROLL for (F& v : panel) v = cubic(v);
    store_operand<kFp8>(hidden + t, kTile, n, panel);
  });
}

template <bool kFp8>
[[gnu::noinline]] void multiply(const Unit* x, int rows, const Unit* w, int outputs, Unit* to) {
  product(x, rows, Packed{w}, outputs, FromZero{}, ToOperand<kFp8>{to});
}

// Reads scratch.x and scratch.sum, and leaves attention's input and skip path in their place.
template <bool kFp8>
void feed_forward(const Block& block, const Scratch& scratch) {
  const int width = block.width, rows = width / kPack, hidden_rows = block.hidden / kPack;
  const int branch = width / block.groups;
  const bool dense = block.ffn == Ffn::dense, split = block.ffn == Ffn::split;
  const int input_rows = split ? branch / kPack : rows;
  if (split) multiply<kFp8>(scratch.x, rows, block.w0, width, scratch.grouped);

  const Unit* w2 = nullptr;
  for (int g = 0; g < block.groups; ++g) {
    const Index offset = Index(g) * branch / kPack * kTile;
    const Unit* w1 = block.w1 + Index(g) * input_rows * block.hidden;
    w2 = block.w2 + Index(g) * hidden_rows * (dense ? width : branch);
    expand<kFp8>(split ? scratch.grouped + offset : scratch.x, input_rows, w1, block.hidden,
                 scratch.work);
    if (!dense) {
      multiply<kFp8>(scratch.work, hidden_rows, w2, branch, scratch.mixed + offset);
    } else if (g + 1 < block.groups) {
      product(scratch.work, hidden_rows, Packed{w2}, width, From{scratch.sum},
              ToFloat{scratch.sum});
    }
  }
  product(dense ? scratch.work : scratch.mixed, dense ? hidden_rows : rows,
          Packed{dense ? w2 : block.w3}, width, From{scratch.sum},
          ToResidual<kFp8>{scratch.x, scratch.sum, block.attention_skip, block.wide_residual});
}

}  // namespace
}  // namespace relume
