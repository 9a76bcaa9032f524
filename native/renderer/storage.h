// Values at rest: a level's activations between blocks, and compact weights.
//
// Precision fp8 keeps them as E4M3 codes, a panel's four channels to a unit. Precision float keeps
// activations as operands.
#pragma once

#include "../common/gemm.h"
#include "contract.h"
#if defined(RELUME_INT8)
#include "../common/gemm_int8.h"
#endif

namespace relume {
namespace {

template <bool kFp8>
constexpr int kLevelPack = kFp8 ? kCodePack : kPack;

// E4M3's subnormals are moved to the binade below its normals, so no FP32 subnormal ever arises.
constexpr uint32_t kCodeBias = 120u << 23;

// The code of a value that E4M3 holds exactly, in the top byte.
INLINE U encode(F v) {
  const F size = abs(v), moved = max(size, size * 0.5f + 0x1p-7f);
  return ((U(moved) - kCodeBias) << 4 & 0x7F000000u) | (U(v) & 0x80000000u);
}

INLINE F decode(U top_byte) {
  const F moved = F((top_byte >> 4 & 0x07F00000u) + kCodeBias);
  return F(U(min(moved, moved * 2.f - 0x1p-6f)) | (top_byte & 0x80000000u));
}

// Rounds a panel in place and stores it in a quad's rows, from channel n.
template <bool kFp8>
INLINE void store_level(Unit* to, int n, Panel& panel) {
  if constexpr (kFp8) {
    U codes{};
    UNROLL for (int j = 0; j < kPanel; ++j) codes |= encode(r8<true>(panel[j])) >> (24 - 8 * j);
    store(to + unsigned(n) / kCodePack * kQuad, F(codes));
  } else {
    store_operand<false>(to, kQuad, n, panel);
  }
}

// The reverse. read(offset) gives the units of the row at that offset in the quad.
template <bool kFp8, class Read>
INLINE void read_level(int n, Panel& panel, Read read) {
  constexpr int kPerUnit = kLevelPack<kFp8>;
  UNROLL for (int j = 0; j < kPanel; j += kPerUnit) {
    const F units = read((unsigned(n) / kPerUnit + j / kPerUnit) * kQuad);
    UNROLL for (int i = 0; i < kPerUnit; ++i) {
      panel[j + i] = kFp8 ? decode(U(units) << (24 - 8 * i)) : unpack(units, i);
    }
  }
}

template <bool kFp8>
INLINE void load_level(const Unit* from, int n, Panel& panel) {
  read_level<kFp8>(n, panel, [from](Index offset) INLINED { return load(from + offset); });
}

// Compact weights are packed ones, taken as the rows of one long quad and stored like a level.
inline void decompress(const Unit* codes, Index units, Unit* packed) {
  for (Index i = 0; i < units; i += kPanel / kPack * kQuad, codes += kQuad) {
    for (int t = 0; t < kQuad; t += kWidth) {
      Panel panel;
      load_level<true>(codes + t, 0, panel);
      store_packed<true>(packed + i + t, kQuad, 0, panel);
    }
  }
}

#if defined(RELUME_INT8)
using Matrix = Int8Matrix;

struct Weights {
  Unit* spare = nullptr;

  Matrix columns(const Unit* matrix, int inputs, Span outputs) {
    return Int8Matrix{matrix, inputs}.from_output(outputs.first);
  }
};
#else
using Matrix = Packed;

// Reads a block's matrices. Compact ones are decoded into `spare`, one after another.
struct Weights {
  Unit* spare = nullptr;

  Matrix columns(const Unit* matrix, int inputs, Span outputs) {
    const int rows = inputs / kPack;
    if (!spare) return {matrix + Index(outputs.first) * rows, rows};
    const Index units = Index(outputs.count) * rows;
    decompress(matrix + Index(outputs.first) * (inputs / kCodePack), units, spare);
    spare += units;
    return {spare - units, rows};
  }
};
#endif

[[gnu::noinline]] inline void accumulate(const Unit* x, int rows, Matrix w, int outputs,
                                         float* sum) {
  gemm(x, rows, w, outputs, From{sum}, ToFloat{sum});
}

}  // namespace
}  // namespace relume
