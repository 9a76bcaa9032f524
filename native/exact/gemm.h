// GEMMs summed as NVIDIA's tensor cores sum them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace relume::exact {

// c [count, rows, columns] += a [count, rows, depth] b [count, depth, columns]
struct Job {
  const void *a, *b;
  uint16_t* c;  // the bits of halves
  size_t count, rows, depth, columns;
  bool halves;     // whether a and b hold halves, and not E4M3 codes
  bool blackwell;  // whether to follow that generation's rule, and not Ada's
};

// One source, compiled twice. Both give the same bits.
void portable_gemm(const Job& job);
void avx2_gemm(const Job& job);

}  // namespace relume::exact
