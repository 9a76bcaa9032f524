"""NVIDIA's packed records: which bytes hold which parameter."""

import functools
import io
import logging
import math
from collections.abc import Mapping

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.network.geometry import round_up
from relume.network.layout import Layout
from relume.network.plan import FP8_MATRICES, Block, blocks_of
from relume.weights import e4m3
from relume.weights.container import Bytes
from relume.weights.known import NETWORKS as NETWORKS
from relume.weights.known import identify, network_of
from relume.weights.model import ALL_CONTROLS, Model
from relume.weights.orders import FP8_TILES, HALF_TILES, PRIOR_TILES

Field = str | int  # a parameter's name, or a number of bytes that nothing reads
MAX_RECORDS = 1024  # that a container may list
_PAD = 16
_TILINGS = dict.fromkeys(FP8_MATRICES, FP8_TILES)
_TILINGS |= {"adapter": HALF_TILES, "head": HALF_TILES, "prior": PRIOR_TILES}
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


def decode(records: Mapping[str, Bytes]) -> Model:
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
    return Model(network, "fp8", layout, tensors, blend_scale, controls=ALL_CONTROLS, unread=unread)


def fits(model: Model) -> bool:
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


def encode(model: Model) -> dict[str, bytes]:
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
