#include "isa.h"

#include <string_view>

#if defined(RELUME_X86)
#include <cpuid.h>
#if defined(RELUME_HAS_AMX)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(RELUME_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(RELUME_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace relume {

extern const InstructionSet portable, avx2, avx512, avx512bf16, amxbf16, neon, neonbf16;
extern const InstructionSet avx2int8, avx512int8;

#if defined(RELUME_X86)
namespace {

// CPUID is read directly because __builtin_cpu_supports needs a run-time library that clang-cl
// does not link.
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

}  // namespace
#endif

std::vector<const InstructionSet*> usable_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(RELUME_X86)
  const auto all = [](unsigned value, unsigned bits) { return (value & bits) == bits; };
  const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
  unsigned saved = 0, unused;  // the registers that the operating system preserves
  if (basic.c & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const bool has_avx2 = all(saved, 0x06) && all(basic.c, bit_FMA) && all(extended.b, bit_AVX2);
  const bool has_avx512 = has_avx2 && all(saved, 0xE0) &&
                          all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  const bool has_bf16 = (has_avx512 && all(newer.a, 1 << 5)) || RELUME_EMULATED;
  const bool has_amx = has_bf16 && all(extended.d, 1 << 22 | 1 << 24);
#if defined(RELUME_HAS_AMX)
  // Linux lends the matrix registers only to a process that asks.
  constexpr int kRequest = 0x1023, kTileData = 18;
  if (has_amx && all(saved, 3 << 17) && syscall(SYS_arch_prctl, kRequest, kTileData) == 0) {
    sets.push_back(&amxbf16);
  }
#endif
  // On a CPU with AMX, the vector BF16 dot product does less work in a cycle than FP32.
  if (has_bf16 && !has_amx) sets.push_back(&avx512bf16);
  if (has_avx512 || RELUME_EMULATED) sets.push_back(&avx512);
  if (has_bf16 && has_amx) sets.push_back(&avx512bf16);
  if (has_avx2) sets.push_back(&avx2);
#elif defined(RELUME_ARM)
  sets.push_back(&neon);
#if defined(__APPLE__)
  // Apple's BF16 dot product is not known to beat its FP32 multiply-add, so it is only on offer.
  int has_bf16 = 0;
  size_t size = sizeof has_bf16;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bf16, &size, nullptr, 0);
  if (has_bf16) sets.push_back(&neonbf16);
#elif defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  if (getauxval(AT_HWCAP2) & kBf16) sets.insert(sets.begin(), &neonbf16);
#endif
#endif
  sets.push_back(&portable);
  return sets;
}

const InstructionSet* int8_twin([[maybe_unused]] const InstructionSet& set) {
#if defined(RELUME_X86)
  const std::string_view name = set.name;
  const bool has_vnni = Leaf(7, 0).c & bit_AVX512VNNI || RELUME_EMULATED;
  if ((name.starts_with("avx512") || name == "amxbf16") && has_vnni) return &avx512int8;
  if (name == "avx2") return &avx2int8;
#endif
  return nullptr;
}

}  // namespace relume
