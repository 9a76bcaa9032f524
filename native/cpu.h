// Which builds of the kernels this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace relume {

// The first is the default. The last is the portable one.
std::vector<const InstructionSet*> usable_instruction_sets();

}  // namespace relume
