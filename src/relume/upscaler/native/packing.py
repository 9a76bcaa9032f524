"""The upscaler's weights, in the form that the kernels read them."""

from typing import NamedTuple

import numpy as np

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.engines.native.buffers import aligned
from relume.engines.native.packing import pack_matrices
from relume.upscaler.layout import (
    COLOUR,
    INPUTS,
    PAST_A,
    PAST_B,
    PAST_C,
    PAST_JITTERED,
    SCORE_LIMIT,
    Block,
    Layout,
)

Weights = dict[str, Array]


class Stage(NamedTuple):
    """A block, with the products that bring its input down or its output up."""

    block: Block
    kernel: _kernels.UpscalerBlock


def _within(weights: Weights, name: str, new_name: str = "") -> Weights:
    prefix = f"{name}."
    return {
        new_name + key.removeprefix(prefix): values
        for key, values in weights.items()
        if key.startswith(prefix)
    }


def _widened(values: Array, groups: int, width: int) -> Array:
    """With zeros after each of the last axis' groups, to make it `width` long."""
    values = values.reshape(*values.shape[:-1], groups, -1)
    wider = np.zeros((*values.shape[:-1], width), np.float32)
    wider[..., : values.shape[-1]] = values
    return wider.reshape(*values.shape[:-2], -1)


def _packed(weights: Weights, isa: _kernels.InstructionSet) -> Weights:
    packed = {}
    for key, values in weights.items():
        if values.ndim == 2:
            is_first = key == "entry.weight" and len(values) == 4 * INPUTS  # which stays FP32
            pack = 1 if is_first else isa.pack
            packed[key] = pack_matrices(np.ascontiguousarray(values), pack, isa.by_output)
        else:
            packed[key] = aligned(values.shape)
            packed[key][:] = values
    return packed


def _folded(weights: Weights) -> Weights:
    """One block's, with the norms' gains and the scale of the scores in its matrices."""
    readers = {"attention": ("query", "value"), "mixer": ("value",), "mlp": ("up.weight",)}
    for part, names in readers.items():
        if (gain := weights.pop(f"{part}.gain", None)) is not None:
            weights |= {f"{part}.{n}": gain[:, None] * weights[f"{part}.{n}"] for n in names}
    weights["attention.query"] /= SCORE_LIMIT**0.5
    weights["attention.table"] = weights["attention.table"] / SCORE_LIMIT
    return {key: values.mT if key.endswith("table") else values for key, values in weights.items()}


def _for_differences(embed: Array) -> Array:
    """The kernels give each past less the colour. The colour's rows make up for that."""
    cells = embed.reshape(4, INPUTS, -1).copy()
    cells[:, COLOUR] += sum(cells[:, past] for past in (PAST_A, PAST_C, PAST_B, PAST_JITTERED))
    return cells.reshape(embed.shape)


def pack_stages(layout: Layout, weights: Weights, isa: _kernels.InstructionSet) -> list[Stage]:
    head = {key: weights[key] for key in ("head.weight", "head.bias")}
    weights = weights | {key: _widened(v, 4, _kernels.PREDICTIONS) for key, v in head.items()}
    weights["embed.weight"] = _for_differences(weights["embed.weight"])
    inner = [""] * (len(layout.blocks) - 3)
    entries, exits = ["embed", "merge1", "merge2", *inner], [*inner, "expand2", "expand1", "head"]
    stages = []
    for block, before, after in zip(layout.blocks, entries, exits, strict=True):
        own = _folded(_within(weights, block.name))
        own |= _within(weights, before, "entry.") | _within(weights, after, "exit.")
        inputs = len(own["entry.weight"]) // 4 if before else block.width
        outputs = len(own["exit.bias"]) // 4 if after else block.width
        sizes = block.width, block.heads, inputs, outputs
        stages.append(Stage(block, _kernels.UpscalerBlock(isa.pack, *sizes, _packed(own, isa))))
    return stages


def pack_detail(weights: Weights, isa: _kernels.InstructionSet) -> _kernels.UpscalerDetail:
    own = _within(weights, "detail")
    last = {"last.weight": np.vstack([own.pop("direct"), own.pop("out.weight")])}
    last["last.bias"] = own.pop("out.bias")
    own |= {key: _widened(values, 1, _kernels.DETAIL_OUTPUTS) for key, values in last.items()}
    return _kernels.UpscalerDetail(isa.pack, _packed(own, isa))
