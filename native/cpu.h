// Which builds of the kernels this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace relume {

// The first is the default. The last is the portable one.
std::vector<const InstructionSet*> usable_instruction_sets();

// The build that gives a usable set int8 precision, or null if this CPU has none.
const InstructionSet* int8_twin(const InstructionSet& set);

}  // namespace relume
