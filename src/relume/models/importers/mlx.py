"""MLX-DLSS's safetensors files, packed and logical, and its package."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.models import store
from relume.models.importers import records
from relume.models.importers.container import (
    NETWORKS,
    RESOURCES,
    Bytes,
    Container,
    Shape,
    assemble,
    check_bytes,
    check_shape,
    file_inside,
    file_sha256,
    identify,
    narrowest,
    sha256,
)
from relume.models.importers.records import POSITION_BIAS_TILES, TOKENS
from relume.models.renderer.layout import HEAD_WIDTH, Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import Block

PACKED_SUFFIX, LOGICAL_PREFIX = "-packed-u8-v2", "dlssnr-logical-"
_LOGICAL = LOGICAL_PREFIX + "v18"
_ARCHITECTURE = ".neural-rendering-transformer.v1"  # after the project's name, which once changed
_NAMES = {
    "adapter": "input_adapter_weight",
    "up": "weight0",
    "down": "weight0",
    "up_scale": "inp_merge_sin",
    "skip_scale": "sin",
    "ffn_skip": "ffn_cos_skip",
    "qkv": "qkv_weight",
    "prior": "attn_bias",
    "head_scale": "attn_scale",
    "projection": "projection_weight",
    "attention_skip": "attn_cos_skip",
}
_NAMES_BY_KIND = {
    "dense": {"w1": "weight1", "w2": "weight2"},
    "expert": {
        "w1": "ffn_expand_weight",
        "w2": "ffn_branch_projection_weight",
        "w3": "ffn_output_projection_weight",
    },
    "split": {
        "w0": "first_projection_weight",
        "w1": "group_expand_weight",
        "w2": "group_project_weight",
        "w3": "weight3",
        "down": "weight",
    },
    "global": {"w1": "weight", "w2": "weight"},
    "bridge": {"up": "conv_weight", "skip_scale": "inp_upsample_sin"},
}


def _stored_as(block: Block, parameter: str) -> dict[str, Shape]:
    """The logical tensors that make up one parameter."""
    shape, kind = block.shapes()[parameter], block.ffn if block.kind == "window" else block.kind
    if parameter == "head":
        return dict.fromkeys(("out_gain", "out_conv_weight"), (shape[0] // 2, shape[1]))
    if parameter == "skip_scale" and block.entry == "merge":
        return {"inp_merge_cos": shape}
    if kind == "expert":
        tiled = {"w1": (block.heads, 4, block.heads, 32, 32), "w2": (block.heads, 4, 32, 32)}
        shape = tiled.get(parameter, shape)
    return {(_NAMES | _NAMES_BY_KIND[kind])[parameter]: shape}


def _natural(block: Block, parameter: str, stored: Array) -> Array:
    if parameter == "qkv":
        stored = stored.reshape(block.width, 3, block.heads, HEAD_WIDTH).swapaxes(1, 2)
    elif parameter == "prior" and block.heads in (1, 16):  # these were left as the record has them
        stored = POSITION_BIAS_TILES.unpack(stored, stored.shape)
    elif parameter == "prior":
        stored = stored[:, TOKENS][:, :, TOKENS]
    elif parameter == "w1" and stored.ndim == 5:
        stored = stored.transpose(0, 2, 3, 1, 4)
    return stored.reshape(block.shapes()[parameter])


def _scalar_name(record: str) -> str:
    return record.removesuffix("layer") + "attention_scalar"


@functools.cache
def _parts(layout: Layout) -> dict[tuple[Block, str], dict[str, Shape]]:
    return {
        (block, field): {
            record.removesuffix("layer") + name: shape
            for name, shape in _stored_as(block, field).items()
        }
        for record, (block, fields) in records.layers(layout).items()
        for field in fields
        if isinstance(field, str)
    }


def _shapes(layout: Layout) -> dict[str, Shape]:
    scalars = [records.blend_record(layout), *map(_scalar_name, records.scalar_records(layout))]
    shapes = {name: shape for parts in _parts(layout).values() for name, shape in parts.items()}
    return shapes | dict.fromkeys(scalars, (1,))


def _logical(file: store.TensorFile) -> RendererModel:
    version = (file.metadata() or {}).get("format", "")  # a package's file need not say
    if version.startswith(LOGICAL_PREFIX) and version != _LOGICAL:
        raise RelumeError(
            f"Its format is {version[:80]!r}, and Relume reads {_LOGICAL}; earlier versions decode "
            "some blocks wrongly. Make it again with a current MLX-DLSS, or use the DLL."
        )
    network = identify("Tensor", file.keys(), _shapes)
    layout = NETWORKS[network]
    for name, shape in _shapes(layout).items():
        found = file.get_slice(name)
        check_shape(name, found.get_shape(), shape)
        if found.get_dtype() not in ("F16", "F32"):
            raise RelumeError(f"Tensor {name} is {found.get_dtype()}, not F16 or F32.")
    tensors = {}
    for (block, parameter), parts in _parts(layout).items():
        stored = narrowest(parameter, np.concatenate([file.get_tensor(n) for n in parts]))
        tensors[block.key(parameter)] = _natural(block, parameter, stored)
    scalars = {name: file.get_tensor(_scalar_name(name)) for name in records.scalar_records(layout)}
    unread = dict.fromkeys(sorted(records.roster(layout)), b"")
    with np.errstate(over="ignore"):
        unread |= {name: scalar.astype("<f2").tobytes() for name, scalar in scalars.items()}
    blend_scale = float(file.get_tensor(records.blend_record(layout))[0])
    return assemble(network, tensors, blend_scale, unread)


def read_logical(path: Path, file: store.TensorFile) -> Container:
    return Container("mlx-logical", _logical(file), path)


def read_packed(path: Path, file: store.TensorFile) -> Container:
    names = sorted(file.keys())
    identify("Record", names, records.roster)
    for name in names:
        found = file.get_slice(name)
        if found.get_dtype() != "U8" or len(found.get_shape()) != 1:
            raise RelumeError(f"Record {name} is not a flat tensor of U8.")
    records.check_lengths({name: file.get_slice(name).get_shape()[0] for name in names})
    model = records.decode({name: file.get_tensor(name).data for name in names})
    declared = file.metadata().get("resource_sha256", "").lower()
    return Container("mlx-packed", model, path, declared if _is_hash(declared) else None)


def _is_hash(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def read_package(folder: Path, manifest: dict[str, Any]) -> Container:
    architecture = str(manifest.get("architecture", _ARCHITECTURE))
    if _ARCHITECTURE not in architecture:
        raise RelumeError(f"It is a package of another architecture, {architecture[:80]!r}.")
    weights = manifest.get("weights")
    named = weights.get("file") if isinstance(weights, dict) else None
    path = file_inside(folder, named if isinstance(named, str) else "weights.safetensors")
    check_bytes(path.name, path.stat().st_size)
    # The manifest's keys are not specified, so the file's hash may stand under any of them.
    listed = [text for text in json.dumps(manifest).lower().split('"') if _is_hash(text)]
    if listed and file_sha256(path) not in listed:
        raise RelumeError(f"{path.name} does not have the SHA-256 listed for it, so it is damaged.")
    with store.opened(path) as file:
        return Container("mlx-package", _logical(file), path)


def packed_bytes(payloads: Mapping[str, Bytes]) -> bytes:
    network = identify("Record", payloads, records.roster)
    name, framed = RESOURCES[network], sha256(records.join_resource(payloads))
    framing = {
        record: {
            "byteCount": len(payload),
            "dtypeCode": 1,
            "metadata0": 0,
            "metadata1": 0,
            "dimensions": [len(payload) // 2],
        }
        for record, payload in payloads.items()
    }
    metadata = {
        "format": f"dlssnr-{name}{PACKED_SUFFIX}",
        "resource_name": name,
        "resource_sha256": framed,
        "source_kind": "resource",
        "source_sha256": framed,
        "tensor_count": str(len(payloads)),
        "payload_byte_count": str(sum(map(len, payloads.values()))),
        "source_tensor_records": json.dumps(framing),
        "payload_contract": "Each tensor is one record's payload, unchanged.",
    }
    tensors = {record: np.frombuffer(payload, np.uint8) for record, payload in payloads.items()}
    return store.serialise(tensors, metadata)
