"""What `relume inspect` says of a model of any kind: its hashes, its work and its weight map."""

import math
from dataclasses import replace
from typing import Any

from relume.arrays import Array
from relume.geometry import Size
from relume.models.importers import records
from relume.models.importers.container import (
    FILE_HASHES,
    RECORD_HASHES,
    RESOURCE_HASHES,
    Container,
    file_sha256,
    network_of,
    sha256,
)
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import Block, make_plan, padded_size

Json = dict[str, Any]


def _tensor(name: str, shape: tuple[int, ...], kind: str) -> Json:
    return {"name": name, "shape": list(shape), "type": kind, "parameters": math.prod(shape)}


def _parameter(name: str, values: Array) -> Json:
    return _tensor(name, values.shape, "e4m3" if values.itemsize == 1 else values.dtype.name)


def _records(model: RendererModel, block: Block) -> list[Json]:
    """NVIDIA's records of a block. In any other layout, each tensor is a record."""
    arrays = {name: model.tensors[block.key(name)] for name in block.shapes()}
    if not network_of(model.layout):
        return [
            {"name": block.key(name), "bytes": array.nbytes, "tensors": [_parameter(name, array)]}
            for name, array in arrays.items()
        ]
    found = []
    for record, length in records.roster(model.layout).items():
        if record.startswith(f"block{block.index}."):
            _, fields = records.layers(model.layout).get(record, (block, []))
            tensors = [_parameter(name, arrays[name]) for name in fields if isinstance(name, str)]
            scalar = _tensor("unused" if fields else "blend_scale", (1,), "float16")
            found.append({"name": record, "bytes": length, "tensors": tensors or [scalar]})
    return found


def _hashes(container: Container, model: RendererModel) -> list[Json]:
    hashes = {"file": container.file and file_sha256(container.file)}
    hashes["resource"] = container.resource_sha256
    # A container may have lost the resource's framing, but the records can still be recognised.
    payloads = records.encode(model) if records.fits(model) else {}
    if payloads and container.kind not in ("dll", "resource"):
        hashes["repacked resource"] = sha256(records.join_resource(payloads))
    if payloads and network_of(model.layout) == "nvidia-71":
        hashes |= {n: sha256(payloads[n]) for n in ("block0.layer0.layer", "block39.layer0.layer")}
    names = FILE_HASHES | RESOURCE_HASHES | RECORD_HASHES
    return [{"of": of, "sha256": h, "known_as": names.get(h)} for of, h in hashes.items() if h]


def _describe_renderer(container: Container, model: RendererModel, frame: Size) -> Json:
    plan = make_plan(model.layout, padded_size(model.layout, frame))
    blocks: list[Json] = []
    for block in plan.blocks:
        found = _records(model, block)
        blocks.append(
            {
                "block": block.index,
                "kind": block.kind,
                "ffn": None if block.kind == "bridge" else block.ffn,
                "entry": block.entry,
                "exit": block.exit,
                "width": block.width,
                "grid": list(plan.grids[block.level]),
                "bytes": sum(record["bytes"] for record in found),
                "parameters": sum(t["parameters"] for record in found for t in record["tensors"]),
                "macs": replace(plan, blocks=(block,)).macs(),
                "records": found,
            }
        )
    return {
        "container": container.kind,
        "model": model.name,
        "network": network_of(model.layout),
        "resources": dict(container.networks),
        "credits": model.credits,
        "hashes": _hashes(container, model),
        "blocks": len(blocks),
        "records": sum(len(block["records"]) for block in blocks),
        "payload_bytes": sum(block["bytes"] for block in blocks),
        "parameters": sum(block["parameters"] for block in blocks),
        "size": list(frame),
        **model.describe(frame),
        "map": blocks,
    }


def describe(container: Container, frame: Size) -> Json:
    """For any kind but the renderer, `container` is the name of the model's file format."""
    model = container.model
    if isinstance(model, RendererModel):
        return _describe_renderer(container, model, frame)
    report = {
        "container": model.format,
        "model": model.name,
        "sha256": container.file and file_sha256(container.file),
        "parameters": sum(tensor.size for tensor in model.tensors.values()),
        "payload_bytes": sum(tensor.nbytes for tensor in model.tensors.values()),
        "size": frame,
        "credits": model.credits,
    }
    return report | model.describe(frame)
