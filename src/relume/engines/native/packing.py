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


def _compact_names(block: Block, precision: str) -> set[str]:
    if precision != "fp8" or block.width < COMPACT_WIDTH:
        return set()
    return block.shapes().keys() & FP8_MATRICES - {"up", "down"}


def packed_bytes(block: Block, precision: str, pack: int) -> int:
    packs = dict.fromkeys(FP8_MATRICES, pack)
    packs |= dict.fromkeys(_compact_names(block, precision), _kernels.CODE_PACK)
    return sum(4 * math.prod(shape) // packs.get(name, 1) for name, shape in block.shapes().items())


def _room_for(matrices: Array, pack: int) -> Array:
    count, inputs, outputs = matrices.shape
    return aligned((count, outputs // _kernels.PANEL, inputs // pack, _kernels.PANEL))


def _matrices(values: Array, pack: int) -> Array:
    values = values.reshape(-1, *values.shape[-2:])
    packed = _room_for(values, pack)
    _kernels.pack_matrices(values, packed, pack)
    return packed


def _codes(tensor: Array, pack: int, pool: _kernels.Pool) -> Array:
    codes = tensor if tensor.dtype == np.uint8 else e4m3.codes(e4m3.nearest(tensor))
    codes = np.ascontiguousarray(codes).reshape(-1, *codes.shape[-2:])
    packed = _room_for(codes, _kernels.CODE_PACK)
    _kernels.pack_codes(pool, codes, packed, pack)
    return packed


@dataclass(frozen=True)
class PackedBlock:
    kernel: _kernels.Block
    weights: dict[str, Array]


def pack_block(
    model: Model, block: Block, precision: Precision, pack: int, pool: _kernels.Pool
) -> PackedBlock:
    compact = _compact_names(block, precision)
    packed = model.block_weights(block, precision, without=compact)
    for name, values in packed.items():
        if name in FP8_MATRICES:
            packed[name] = _matrices(values, pack)
        elif name in ("adapter", "head"):
            packed[name] = _matrices(values, 1)
        elif name == "prior":
            packed[name] = aligned(values.shape)
            packed[name][:] = values.mT
    packed |= {name: _codes(model.tensors[block.key(name)], pack, pool) for name in compact}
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
        bool(compact),
        packed,
    )
    return PackedBlock(kernel, packed)
