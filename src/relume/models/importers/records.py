"""NVIDIA's packed records: which bytes hold which parameter, and the resource that frames them."""

import functools
import io
import logging
import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.geometry import round_up
from relume.models import e4m3
from relume.models.base import ALL_CONTROLS
from relume.models.importers.container import NETWORKS, Bytes, identify, network_of
from relume.models.renderer.layout import Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES, Block, blocks_of

# The orders in which NVIDIA's records hold matrices, position biases and a window's tokens.

SLOTS = np.arange(64).reshape(2, 2, 4, 4).transpose(0, 2, 1, 3).ravel()
"""The slot of each token, listed row by row. Slots go by 4x4 quadrant, and then by row."""
TOKENS = np.argsort(SLOTS)  # the inverse


class Tiling(NamedTuple):
    """Tensor-core fragments: tiles of 16 columns, which go row by row.

    A stack of matrices is therefore packed like one tall matrix.
    """

    tile: tuple[int, ...]  # a tile's axes as stored
    axes: tuple[int, ...]  # from those, after the two that count tiles, to rows and columns

    def unpack(self, stored: Array, shape: tuple[int, ...]) -> Array:
        tiles = stored.reshape(-1, shape[-1] // 16, *self.tile)
        return tiles.transpose(self.axes).copy().reshape(shape)

    def pack(self, matrix: Array) -> Array:
        stored = (-1, matrix.shape[-1] // 16, *self.tile)
        tiles = matrix.reshape([stored[axis] for axis in self.axes])
        return tiles.transpose(np.argsort(self.axes)).ravel()


FP8_TILES = Tiling((8, 4, 2, 4, 2), (0, 5, 3, 6, 1, 4, 2))
HALF_TILES = Tiling((8, 4, 2, 2, 2), (0, 5, 3, 6, 1, 4, 2))
POSITION_BIAS_TILES = Tiling((8, 4, 2, 2, 2), (0, 5, 2, 1, 4, 3, 6))


Field = str | int  # a parameter's name, or a number of bytes that nothing reads
MAX_RECORDS = 1024  # that a container may list
_PAD = 16
_TILINGS = dict.fromkeys(FP8_MATRICES, FP8_TILES)
_TILINGS |= {"adapter": HALF_TILES, "head": HALF_TILES, "prior": POSITION_BIAS_TILES}
_log = logging.getLogger("relume")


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


def _dtype(parameter: str) -> np.dtype[np.generic]:
    return np.dtype(
        "u1" if parameter in FP8_MATRICES else "<f4" if parameter == "head_scale" else "<f2"
    )


def _stored_shape(block: Block, parameter: str) -> tuple[int, ...]:
    shape = block.shapes()[parameter]
    return (shape[0], round_up(shape[1], 16)) if parameter == "head" else shape


def _length(block: Block, field: Field) -> int:
    if isinstance(field, int):
        return field
    return math.prod(_stored_shape(block, field)) * _dtype(field).itemsize


@functools.cache
def layers(layout: Layout) -> dict[str, tuple[Block, list[Field]]]:
    """The block and fields of every record but the blend scale's."""
    return {
        f"block{block.index}.layer{layer}.layer": (block, fields)
        for block in blocks_of(layout)
        for layer, fields in enumerate(_block_records(block))
    }


def blend_record(layout: Layout) -> str:
    return f"block{blocks_of(layout)[-1].index}.layer0.blend_scale"


def scalar_records(layout: Layout) -> list[str]:
    """Those that hold one half, which the network never reads."""
    return [name for name, (_, fields) in layers(layout).items() if fields == [2]]


@functools.cache
def roster(layout: Layout) -> dict[str, int]:
    """The name and length of every record of one of NVIDIA's networks."""
    lengths = {
        name: sum(_length(block, field) for field in fields)
        for name, (block, fields) in layers(layout).items()
    }
    return lengths | {blend_record(layout): 2}


def check_lengths(lengths: Mapping[str, int]) -> str:
    """The network that has exactly these records."""
    network = identify("Record", lengths, roster)
    for name, wanted in roster(NETWORKS[network]).items():
        if lengths[name] != wanted:
            raise RelumeError(f"Record {name} has {lengths[name]} bytes, not {wanted}.")
    return network


def decode(records: Mapping[str, Bytes]) -> RendererModel:
    """Recognise the network by its records' names, and unpack it. No tensor is a view of them."""
    network = check_lengths({name: len(payload) for name, payload in records.items()})
    layout, tensors, unread = NETWORKS[network], {}, dict.fromkeys(records, b"")
    for name, (block, fields) in layers(layout).items():
        rest = memoryview(records[name])
        for field in fields:
            data, rest = rest[: _length(block, field)], rest[_length(block, field) :]
            if isinstance(field, int):
                unread[name] += data
                continue
            values, shape = np.frombuffer(data, _dtype(field)), _stored_shape(block, field)
            values = _TILINGS[field].unpack(values, shape) if field in _TILINGS else values.copy()
            if field == "head":
                values, spare = np.hsplit(values, [block.shapes()[field][1]])
                unread[name] += spare.tobytes()
            tensors[block.key(field)] = values
        unread[name] = unread[name].rstrip(b"\0")
    blend_scale = float(np.frombuffer(records[blend_record(layout)], "<f2")[0])
    return RendererModel(
        network, "fp8", layout, tensors, blend_scale, controls=ALL_CONTROLS, unread=unread
    )


def fits(model: RendererModel) -> bool:
    """Whether the model is held in the records' own types, so that packing rounds nothing."""
    return (
        network_of(model.layout) is not None
        and model.blend_scale <= np.finfo(np.float16).max.item()
        and all(t.dtype == _dtype(key.rpartition(".")[2]) for key, t in model.tensors.items())
    )


def _narrowed(key: str, values: Array, dtype: np.dtype[np.generic]) -> tuple[Array, int]:
    """The nearest values of a record's type, and how many that changes."""
    if values.dtype == dtype:
        return values, 0
    values = e4m3.widen(values) if values.dtype == np.uint8 else values
    with np.errstate(over="ignore"):
        nearest = e4m3.nearest(values) if dtype == np.uint8 else values.astype(dtype)
    if not np.isfinite(nearest).all():
        raise RelumeError(
            f"{key} reaches {abs(values).max():g}, and its record holds at most 65504. "
            "Convert the model to .safetensors or .onnx."
        )
    changed = int(np.count_nonzero(nearest != values))
    return e4m3.codes(nearest) if dtype == np.uint8 else nearest, changed


def encode(model: RendererModel) -> dict[str, bytes]:
    """The inverse of `decode`. Records go in the order that the model came in, or else by name."""
    if not network_of(model.layout):
        raise RelumeError(
            f"{model.name} has a layout of its own, and packed records hold only NVIDIA's two. "
            "Convert it to .safetensors or .onnx."
        )
    blend, _ = _narrowed("The blend scale", np.array([model.blend_scale]), np.dtype("<f2"))
    records, rounded = {blend_record(model.layout): blend.tobytes()}, 0
    for name, (block, fields) in layers(model.layout).items():
        unread, parts = io.BytesIO(model.unread.get(name, b"")), []
        for field in fields:
            if isinstance(field, int):
                parts.append(unread.read(field).ljust(field, b"\0"))
                continue
            key = block.key(field)
            values, changed = _narrowed(key, model.tensors[key], _dtype(field))
            rounded += changed
            if field == "head":
                length = _length(block, field) - values.nbytes
                spare = np.frombuffer(unread.read(length).ljust(length, b"\0"), values.dtype)
                values = np.hstack([values, spare.reshape(len(values), -1)])
            parts.append((_TILINGS[field].pack(values) if field in _TILINGS else values).tobytes())
        records[name] = b"".join(parts)
    if rounded:
        _log.warning(
            "%s of %s's parameters were rounded to the records' E4M3 and half precision.",
            f"{rounded:,}",
            model.name,
        )
    return {name: records[name] for name in (*model.unread, *sorted(records)) if name in records}


# The framing of NVIDIA's weight resource: a length, then named records back to back.

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QQQI")  # bytes left in the record (twice), payload bytes, kind
_TRAILER = struct.Struct("<QQI")  # zero, the rank, and the payload's length in pairs of bytes
_MAX_NAME = 64


def split_resource(resource: memoryview) -> dict[str, memoryview]:
    """Each record's payload, by name, without copying."""
    size = len(resource)
    if size < _LENGTH.size or _LENGTH.unpack_from(resource)[0] != size:
        raise RelumeError(f"Its weights are {size:,} bytes, which is not the length they declare.")
    records: dict[str, memoryview] = {}
    position = _LENGTH.size
    while position < size:
        damaged = RelumeError(f"The record at byte {position} of its weights is damaged.")
        name_start = position + _LENGTH.size
        if name_start > size:
            raise damaged
        name_end = name_start + _LENGTH.unpack_from(resource, position)[0]
        start = name_end + _HEADER.size
        if name_end - name_start > _MAX_NAME or start > size or len(records) == MAX_RECORDS:
            raise damaged
        name = bytes(resource[name_start:name_end]).decode("ascii", "replace")
        left, again, length, kind = _HEADER.unpack_from(resource, name_end)
        position = start + length + _TRAILER.size
        if not left == again == length + 40 or position > size or name in records:
            raise damaged
        if (kind, *_TRAILER.unpack_from(resource, start + length)[1:]) != (1, 1, length // 2):
            raise damaged
        records[name] = resource[start : start + length]
    return records


def join_resource(records: Mapping[str, Bytes]) -> bytes:
    parts: list[Bytes] = []
    for name, payload in records.items():
        length = len(payload)
        parts += [_LENGTH.pack(len(name)), name.encode("ascii")]
        parts += [_HEADER.pack(length + 40, length + 40, length, 1), payload]
        parts.append(_TRAILER.pack(0, 1, length // 2))
    return b"".join([_LENGTH.pack(_LENGTH.size + sum(map(len, parts))), *parts])
