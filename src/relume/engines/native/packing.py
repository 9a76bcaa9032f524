"""One block's weights, in the order that the kernels read them."""

import math
from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.engines.native.buffers import aligned
from relume.network.geometry import SHIFTS
from relume.network.plan import FP8_MATRICES, Block
from relume.weights import e4m3
from relume.weights.model import Model, Precision

# From this width fp8 weights stay E4M3 codes, and are decoded slice by slice as they are used.
# Such blocks hold nine tenths of the 71-block network's weights.
COMPACT_WIDTH = 512
_INNER_MATRICES = FP8_MATRICES - {"up", "down"}  # those of the FFN and of attention


def _compact_names(block: Block, precision: str) -> set[str]:
    if precision != "fp8" or block.width < COMPACT_WIDTH:
        return set()
    return block.shapes().keys() & _INNER_MATRICES


def packed_bytes(block: Block, precision: str, pack: int) -> int:
    packs = dict.fromkeys(FP8_MATRICES, pack)
    packs |= dict.fromkeys(_compact_names(block, precision), _kernels.CODE_PACK)
    return sum(4 * math.prod(shape) // packs.get(name, 1) for name, shape in block.shapes().items())


def _room_for(matrices: Array, pack: int) -> Array:
    count, inputs, outputs = matrices.shape
    return aligned((count, outputs // _kernels.PANEL, inputs // pack, _kernels.PANEL))


def pack_matrices(values: Array, pack: int, by_output: bool = False) -> Array:
    values = values.reshape(-1, *values.shape[-2:])
    packed = _room_for(values, pack)
    _kernels.pack_matrices(values, packed, pack, by_output)
    return packed


def _codes(tensor: Array, isa: _kernels.InstructionSet, pool: _kernels.Pool) -> Array:
    codes = tensor if tensor.dtype == np.uint8 else e4m3.codes(e4m3.nearest(tensor))
    codes = np.ascontiguousarray(codes).reshape(-1, *codes.shape[-2:])
    packed = _room_for(codes, _kernels.CODE_PACK)
    _kernels.pack_codes(pool, codes, packed, isa.pack, isa.by_output)
    return packed


def _bytes(values: Array, greatest: int) -> Array:
    """Rounded to whole numbers up to `greatest`, as the kernels' `Bytes` describes."""
    values = values.reshape(-1, *values.shape[-2:])
    count, inputs, outputs = values.shape
    scales = np.maximum(abs(values).max(1, keepdims=True), 2.0**-60) / greatest
    unsigned = (np.rint(values / scales) + (greatest + 1)).astype(np.uint8)
    units = unsigned.mT.copy().view(np.uint32)  # [G, N, K / 4]
    rows = np.concatenate([units, scales.mT.view(np.uint32)], axis=2)
    packed = aligned(
        (count, outputs // _kernels.PANEL, inputs // _kernels.BYTE_PACK + 1, _kernels.PANEL)
    )
    packed.view(np.uint32)[:] = rows.reshape(*packed.shape[:2], _kernels.PANEL, -1).mT
    return packed


@dataclass(frozen=True)
class PackedBlock:
    kernel: _kernels.Block
    weights: dict[str, Array]


def pack_block(
    model: Model,
    block: Block,
    precision: Precision,
    isa: _kernels.InstructionSet,
    pool: _kernels.Pool,
) -> PackedBlock:
    compact, pack = _compact_names(block, precision), isa.pack
    packed = model.block_weights(block, precision, without=compact)
    for name, values in packed.items():
        if name in _INNER_MATRICES and isa.byte_weight:
            packed[name] = _bytes(values, isa.byte_weight)
        elif name in FP8_MATRICES:
            packed[name] = pack_matrices(values, pack, isa.by_output)
        elif name in ("adapter", "head"):
            packed[name] = pack_matrices(values, 1, isa.by_output)
        elif name == "prior":
            packed[name] = aligned(values.shape)
            packed[name][:] = values.mT
    packed |= {name: _codes(model.tensors[block.key(name)], isa, pool) for name in compact}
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
        pack,
        _kernels.Storage["bytes" if isa.byte_weight else "codes" if compact else "operands"],
        packed,
    )
    return PackedBlock(kernel, packed)
