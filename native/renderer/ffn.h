// The feed-forward sublayer of a block, for one tile.
#pragma once

#include "tile.h"

namespace relume {
namespace {

template <bool kFp8>
[[gnu::noinline]] void expand(const Unit* x, Matrix w, int outputs, Unit* hidden) {
  gemm(x, w.rows, w, outputs, FromZero{}, [=](int n, int t, Panel& panel) INLINED {
    UNROLL for (F& v : panel) v = activate<kFp8>(v);
    store_packed<kFp8>(hidden + t, kTile, n, panel);
  });
}

template <bool kFp8>
[[gnu::noinline]] void multiply(const Unit* x, Matrix w, int outputs, Unit* to) {
  gemm(x, w.rows, w, outputs, FromZero{}, ToOperand<kFp8>{to});
}

// The matrices of branch g of an expert or split FFN.
struct Branch {
  int g;
  Matrix w1, w2;

  Branch(const Block& block, int g, Weights& weights) : g(g) {
    const int outputs = block.width / block.groups;
    const int inputs = block.ffn == Ffn::split ? outputs : block.width;
    w1 = weights.columns(block.w1, inputs, {g * block.hidden, block.hidden});
    w2 = weights.columns(block.w2, block.hidden, {g * outputs, outputs});
  }

  template <bool kFp8>
  void run(const Block& block, const Scratch& scratch) const {
    const int outputs = block.width / block.groups;
    const Unit* x = block.ffn == Ffn::split ? rows_from(scratch.grouped, g * outputs) : scratch.x;
    expand<kFp8>(x, w1, block.hidden, scratch.work);
    multiply<kFp8>(scratch.work, w2, outputs, rows_from(scratch.mixed, g * outputs));
  }
};

// The FFN's last GEMM, which leaves attention's input in scratch.x and its skip path in
// scratch.sum.
template <bool kFp8>
[[gnu::noinline]] void contract(const Block& block, const Unit* x, int rows, Matrix w, Span span,
                                const Scratch& scratch) {
  float* sum = scratch.sum + span.first * kTile;
  gemm(x, rows, w, span.count, From{sum},
       ToResidual<kFp8>{rows_from(scratch.x, span.first), sum, block.attention_skip + span.first,
                        block.wide_residual});
}

// The whole FFN, from scratch.x and scratch.sum.
template <bool kFp8>
void feed_forward(const Block& block, const Scratch& scratch) {
  const int width = block.width, hidden = block.hidden;
  const Span all{0, width};
  Weights weights;
  if (block.ffn == Ffn::dense) {
    // The hidden layer is made and used in slices that fit the nearest cache. In int8 they are
    // the channels that share a scale.
    const int slice = width % 256 == 0 && !kByteWeight ? 256 : 128;
    const Matrix w2 = weights.columns(block.w2, hidden, all);
    for (int first = 0; first < hidden; first += slice) {
      expand<kFp8>(scratch.x, weights.columns(block.w1, width, {first, slice}), slice,
                   scratch.work);
      if (first + slice < hidden) {
        accumulate(scratch.work, slice / kPack, w2.from_row(first / kPack), width, scratch.sum);
      } else {
        contract<kFp8>(block, scratch.work, slice / kPack, w2.from_row(first / kPack), all,
                       scratch);
      }
    }
    return;
  }
  if (block.ffn == Ffn::split) {
    multiply<kFp8>(scratch.x, weights.columns(block.w0, width, all), width, scratch.grouped);
  }
  for (int g = 0; g < block.groups; ++g) Branch(block, g, weights).run<kFp8>(block, scratch);
  contract<kFp8>(block, scratch.mixed, width / kPack, weights.columns(block.w3, width, all), all,
                 scratch);
}

}  // namespace
}  // namespace relume
