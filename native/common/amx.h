// Intel's matrix registers. Each holds a square of 16 rows of 16 units.
//
// Operand rows and FP32 rows are already in the order that the instructions take. Weights must
// have each output's units side by side. This is assembly because GCC 12's intrinsics do not tell
// the compiler that they touch memory.
#pragma once

#include "simd.h"

namespace relume {
namespace {

#if !defined(RELUME_AMX)
struct MatrixRegisters {};
#else
constexpr int kSquare = 16;

// Sets the registers up for one call of a kernel. PyTorch may use them otherwise between calls.
struct MatrixRegisters {
  MatrixRegisters() {
    static constexpr struct alignas(64) {
      uint8_t palette[16] = {1};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    __asm__ volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~MatrixRegisters() { __asm__ volatile("tilerelease"); }
};

template <int kTo>
INLINE void clear_square() {
  __asm__ volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
INLINE void load_square(const Unit* from, Index stride) {
  __asm__ volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
INLINE void store_square(float* to, Index stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,4)"
                   :
                   : "r"(to), "r"(stride), "i"(kFrom)
                   : "memory");
}

template <int kSum, int kWeights, int kOperands>
INLINE void multiply_squares() {
  __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSum), "i"(kWeights), "i"(kOperands));
}

// Registers 0 to 3 hold the sums of two squares of outputs, `second` apart, for 32 tokens.
INLINE void load_sums(const float* from, Index stride, int second) {
  load_square<0>(from, stride);
  load_square<1>(from + kSquare, stride);
  load_square<2>(from + second * stride, stride);
  load_square<3>(from + second * stride + kSquare, stride);
}

INLINE void store_sums(float* to, Index stride) {
  store_square<0>(to, stride);
  store_square<1>(to + kSquare, stride);
  store_square<2>(to + kSquare * stride, stride);
  store_square<3>(to + kSquare * stride + kSquare, stride);
}

INLINE void clear_sums() {
  clear_square<0>(), clear_square<1>(), clear_square<2>(), clear_square<3>();
}

INLINE void add_to_sums(const Unit* x, int rows, const Unit* w, Index stride, int second) {
  for (int k = 0; k < rows; k += kSquare, x += kSquare * kTile) {
    load_square<4>(w + k, stride);
    load_square<6>(x, kTile);
    multiply_squares<0, 4, 6>();
    load_square<7>(x + kSquare, kTile);
    multiply_squares<1, 4, 7>();
    load_square<5>(w + second * stride + k, stride);
    multiply_squares<2, 5, 6>();
    multiply_squares<3, 5, 7>();
  }
}

// Turns 16 operand rows into weights whose outputs are their tokens.
[[gnu::noinline]] inline void tokens_as_outputs(const Unit* rows, Unit* to) {
  for (int t = 0; t < kTile; t += kSquare) {
    F v[kSquare];
    UNROLL for (int i = 0; i < kSquare; ++i) v[i] = load(rows + i * kTile + t);
    transpose(v);
    UNROLL for (int i = 0; i < kSquare; ++i) store(to + (t + i) * kSquare, v[i]);
  }
}
#endif

}  // namespace
}  // namespace relume
