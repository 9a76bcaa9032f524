// The upscaler's entry points. Compiled once per instruction set, which RELUME_ISA names.
// A result never depends on which thread makes it, nor on the height of the bands.
#include "head.h"
#include "inputs.h"
#include "output.h"

namespace relume::upscaler {

extern const Kernels RELUME_ISA{brightness, make_inputs, run_block, run_head, run_band};

}  // namespace relume::upscaler
