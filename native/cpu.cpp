#include "cpu.h"

#if defined(RELUME_X86)
#include <cpuid.h>
#endif

namespace relume {

extern const InstructionSet portable, avx2, avx512, avx512bf16;

std::vector<const InstructionSet*> usable_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(RELUME_X86)
  // CPUID is read directly because __builtin_cpu_supports needs a run-time library that clang-cl
  // does not link.
  struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Leaf(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
  };
  const auto all = [](unsigned value, unsigned bits) { return (value & bits) == bits; };
  const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
  unsigned saved = 0, unused;  // the registers that the operating system preserves
  if (basic.c & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const bool has_avx2 = all(saved, 0x06) && all(basic.c, bit_FMA) && all(extended.b, bit_AVX2);
  const bool has_avx512 = has_avx2 && all(saved, 0xE0) &&
                          all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  if (has_avx512 && all(newer.a, 1 << 5)) sets.push_back(&avx512bf16);
  if (has_avx512) sets.push_back(&avx512);
  if (has_avx2) sets.push_back(&avx2);
#endif
  sets.push_back(&portable);
  return sets;
}

}  // namespace relume
