"""NVIDIA's packed records: which bytes hold which parameter, and in what order."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.network.geometry import round_up
from relume.network.layout import NVIDIA_31, NVIDIA_71, Layout
from relume.network.plan import FP8_MATRICES, Block, blocks_of
from relume.weights.model import ALL_CONTROLS, Model

Bytes = bytes | memoryview
Field = str | int  # a parameter's name, or a number of bytes that nothing reads
NETWORKS = {"nvidia-71": NVIDIA_71, "nvidia-31": NVIDIA_31}
_PAD = 16
_TILE_AXES = (0, 5, 3, 6, 1, 4, 2)  # from tensor-core fragments to rows and columns


def _narrow_record(block: Block) -> list[Field]:
    """Up to width 256 a block is one record."""
    stem_pad = _PAD if block.width == 32 else 0
    ffn: list[Field] = ["w1", "w2"] if block.ffn == "dense" else ["w1", "w2", "w3"]
    entries: dict[str, list[Field]] = {
        "none": [_PAD, "ffn_skip", _PAD],
        "adapter": [_PAD, "adapter", "ffn_skip", _PAD],
        "up": ["up", stem_pad, "ffn_skip", stem_pad, "skip_scale"],
        "merge": [_PAD, "ffn_skip", "up_scale", "skip_scale"],
    }
    attention: list[Field] = ["qkv", "prior", "head_scale", -4 * block.heads % 16]
    exits: dict[str, list[Field]] = {"down": ["down", stem_pad], "head": [_PAD, "head"]}
    leave = exits.get(block.exit, [_PAD])
    return [*ffn, *entries[block.entry], *attention, "projection", "attention_skip", *leave]


def _block_records(block: Block) -> list[list[Field]]:
    projection: list[Field] = ["projection", "attention_skip"]
    if block.kind == "bridge":
        return [["up", "skip_scale"]]
    if block.kind == "global":
        return [["w1", _PAD], ["w2", "ffn_skip"], ["head_scale", "qkv"], [2], projection]
    if block.ffn == "split":
        down: list[list[Field]] = [["down", _PAD]] if block.exit == "down" else []
        attention: list[Field] = ["qkv", "prior", "head_scale"]
        return [["w0", "w1", "w2"], ["w3", "ffn_skip"], attention, projection, *down]
    return [_narrow_record(block)]


def _length(block: Block, field: Field) -> int:
    if isinstance(field, int):
        return field
    shape = block.shapes()[field]
    if field == "head":
        return 2 * shape[0] * round_up(shape[1], 16)
    return math.prod(shape) * (1 if field in FP8_MATRICES else 4 if field == "head_scale" else 2)


def _unpack(name: str, shape: tuple[int, ...], data: Bytes) -> Array:
    if name in FP8_MATRICES:
        # A stack of matrices is packed like one tall matrix, since tiles go row by row.
        tiles = np.frombuffer(data, np.uint8).reshape(-1, shape[-1] // 16, 8, 4, 2, 4, 2)
        return tiles.transpose(_TILE_AXES).reshape(shape)
    values = np.frombuffer(data, "<f4" if name == "head_scale" else "<f2").copy()
    if name in ("adapter", "head"):
        tiles = values.reshape(shape[0] // 16, -1, 8, 4, 2, 2, 2)
        return tiles.transpose(_TILE_AXES).reshape(shape[0], -1)[:, : shape[1]]
    if name == "prior":
        tiles = values.reshape(-1, 4, 4, 8, 4, 2, 2, 2)
        return tiles.transpose(0, 1, 6, 3, 2, 5, 4, 7).reshape(shape)
    return values


@functools.cache
def _records(layout: Layout) -> dict[str, tuple[Block, list[Field]]]:
    return {
        f"block{block.index}.layer{layer}.layer": (block, fields)
        for block in blocks_of(layout)
        for layer, fields in enumerate(_block_records(block))
    }


def _blend_record(layout: Layout) -> str:
    return f"block{blocks_of(layout)[-1].index}.layer0.blend_scale"


def roster(layout: Layout) -> dict[str, int]:
    """The name and length of every record of one of NVIDIA's networks."""
    lengths = {
        name: sum(_length(block, field) for field in fields)
        for name, (block, fields) in _records(layout).items()
    }
    return lengths | {_blend_record(layout): 2}


def decode(records: Mapping[str, Bytes]) -> Model:
    """Recognise the network by its records' names, and unpack it."""
    network = min(NETWORKS, key=lambda name: len(roster(NETWORKS[name]).keys() ^ records.keys()))
    layout = NETWORKS[network]
    lengths = roster(layout)
    if odd := sorted(lengths.keys() ^ records.keys()):
        fault = "missing" if odd[0] in lengths else "unknown"
        raise RelumeError(f"Record {odd[0]!r} is {fault}; the nearest known network is {network}.")
    for name, length in lengths.items():
        if len(records[name]) != length:
            raise RelumeError(f"Record {name} has {len(records[name])} bytes, not {length}.")
    tensors = {}
    for name, (block, fields) in _records(layout).items():
        start = 0
        for field in fields:
            end = start + _length(block, field)
            if isinstance(field, str):
                data = records[name][start:end]
                tensors[block.key(field)] = _unpack(field, block.shapes()[field], data)
            start = end
    blend_scale = float(np.frombuffer(records[_blend_record(layout)], "<f2")[0])
    return Model(network, "fp8", layout, tensors, blend_scale, controls=ALL_CONTROLS)
