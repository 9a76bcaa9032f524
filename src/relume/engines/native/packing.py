"""One block's weights, in the order that the kernels read them."""

from dataclasses import dataclass

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.engines.native.buffers import aligned
from relume.network.geometry import SHIFTS
from relume.network.plan import FP8_MATRICES, Block


def _matrices(values: Array, pack: int) -> Array:
    values = values.reshape(-1, *values.shape[-2:])
    count, inputs, outputs = values.shape
    packed = aligned((count, outputs // _kernels.PANEL, inputs // pack, _kernels.PANEL))
    _kernels.pack_matrices(values, packed, pack)
    return packed


@dataclass(frozen=True)
class PackedBlock:
    kernel: _kernels.Block
    weights: dict[str, Array]


def pack_block(block: Block, weights: dict[str, Array], pack: int) -> PackedBlock:
    packed = dict(weights)
    if block.ffn == "dense" and block.kind != "bridge":
        # The hidden layer is made and used in slices that fit the nearest cache.
        hidden = 256 if block.width % 256 == 0 else 128
        packed["w1"] = weights["w1"].reshape(block.width, -1, hidden).swapaxes(0, 1).copy()
        packed["w2"] = weights["w2"].reshape(-1, hidden, block.width)
    for name, values in packed.items():
        if name in FP8_MATRICES:
            packed[name] = _matrices(values, pack)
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
        pack,
        packed,
    )
    return PackedBlock(kernel, packed)
