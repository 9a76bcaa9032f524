// The types and sizes that all kernels share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace relume {

// 32 bits of a GEMM's operand: one FP32 channel, or two BF16 channels.
using Unit = float;
using Index = std::ptrdiff_t;

constexpr int kQuad = 16;  // tokens
constexpr int kTile = 64;  // tokens: one window, or four quads in a row
constexpr int kHeadWidth = 32;
constexpr int kPanel = 4;           // outputs of a packed matrix that are stored together
constexpr int kCodePack = 4;        // E4M3 codes per unit
constexpr int kBytePack = 4;        // int8 values per unit
constexpr int kSlice = kHeadWidth;  // channels that one part of a step makes

struct Span {
  int first, count;
};

struct Image {  // RGB
  const float* data;
  int width, height;
};

}  // namespace relume
