// One build of both networks' kernels for each instruction set, and which of them this CPU can run.
#pragma once

#include <vector>

#include "renderer/contract.h"

namespace relume {

namespace upscaler {
struct Kernels;
}

struct InstructionSet {
  const char* name;
  int pack;         // channels per unit of an operand
  bool by_output;   // a packed matrix keeps each output's units together, not each panel's rows
  int byte_weight;  // if not 0, this is an int8 build, and that its greatest weight
  Kernels float_kernels, fp8_kernels;
  Rows rows;
  const upscaler::Kernels* upscaler;  // null in an int8 build
};

// The first is the default. The last is the portable one.
std::vector<const InstructionSet*> usable_instruction_sets();

// The build that gives a usable set int8 precision, or null if this CPU has none.
const InstructionSet* int8_twin(const InstructionSet& set);

}  // namespace relume
