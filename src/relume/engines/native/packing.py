"""One block's weights, in the order that the kernels read them."""

import math
from dataclasses import dataclass

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.engines.native.buffers import aligned
from relume.network.geometry import SHIFTS
from relume.network.plan import FP8_MATRICES, Block
from relume.weights.model import Model, Precision

# From this width fp8 weights stay E4M3 codes, and are decoded slice by slice as they are used.
# Such blocks hold nine tenths of the 71-block network's weights.
COMPACT_WIDTH = 512
_COMPACT_MATRICES = FP8_MATRICES - {"up", "down"}


def is_compact(block: Block, precision: Precision) -> bool:
    return precision == "fp8" and block.width >= COMPACT_WIDTH


def packed_bytes(block: Block, precision: Precision, pack: int) -> int:
    packs = dict.fromkeys(FP8_MATRICES, pack)
    if is_compact(block, precision):
        packs |= dict.fromkeys(_COMPACT_MATRICES, _kernels.CODE_PACK)
    return sum(4 * math.prod(shape) // packs.get(name, 1) for name, shape in block.shapes().items())


def _matrices(values: Array, pack: int) -> Array:
    values = values.reshape(-1, *values.shape[-2:])
    count, inputs, outputs = values.shape
    packed = aligned((count, outputs // _kernels.PANEL, inputs // pack, _kernels.PANEL))
    _kernels.pack_matrices(values, packed, pack)
    return packed


def _codes(packed: Array, isa: _kernels.InstructionSet) -> Array:
    count, panels, rows, panel = packed.shape
    codes = aligned((count, panels, rows * isa.pack // _kernels.CODE_PACK, panel))
    isa.compress(packed, codes)
    return codes


@dataclass(frozen=True)
class PackedBlock:
    kernel: _kernels.Block
    weights: dict[str, Array]


def pack_block(
    model: Model, block: Block, precision: Precision, isa: _kernels.InstructionSet
) -> PackedBlock:
    packed, compact = model.block_weights(block, precision), is_compact(block, precision)
    for name, values in packed.items():
        if compact and name in _COMPACT_MATRICES:
            packed[name] = _codes(_matrices(values, isa.pack), isa)
        elif name in FP8_MATRICES:
            packed[name] = _matrices(values, isa.pack)
        elif name in ("adapter", "head"):
            packed[name] = _matrices(values, 1)
        elif name == "prior":
            packed[name] = aligned(values.shape)
            packed[name][:] = values.mT
    dx, dy = SHIFTS[block.phase]
    kernel = _kernels.Block(
        _kernels.Kind[block.kind],
        _kernels.Ffn[block.ffn],
        _kernels.Entry[block.entry],
        _kernels.Exit[block.exit],
        block.width,
        block.patch,
        block.wide_residual,
        dx // 4,
        dy // 4,
        isa.pack,
        compact,
        packed,
    )
    return PackedBlock(kernel, packed)
