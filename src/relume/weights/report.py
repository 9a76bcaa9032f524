"""What `relume inspect` says of a container: its hashes and its weight map."""

import math
from dataclasses import replace
from typing import Any

from relume.arrays import Array
from relume.network.geometry import Size, field_size
from relume.network.plan import Block, make_plan
from relume.weights import known, records, resource
from relume.weights.container import Container, file_sha256, sha256
from relume.weights.model import Model

Json = dict[str, Any]


def _tensor(name: str, shape: tuple[int, ...], kind: str) -> Json:
    return {"name": name, "shape": list(shape), "type": kind, "parameters": math.prod(shape)}


def _parameter(name: str, values: Array) -> Json:
    return _tensor(name, values.shape, "e4m3" if values.itemsize == 1 else values.dtype.name)


def _records(model: Model, block: Block) -> list[Json]:
    """NVIDIA's records of a block. In any other layout, each tensor is a record."""
    arrays = {name: model.tensors[block.key(name)] for name in block.shapes()}
    if not known.network_of(model.layout):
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


def _hashes(container: Container) -> list[Json]:
    hashes = {"file": container.file and file_sha256(container.file)}
    hashes["resource"] = container.resource_sha256
    # A container may have lost the resource's framing, but the records can still be recognised.
    payloads = records.encode(container.model) if records.fits(container.model) else {}
    if payloads and container.kind not in ("dll", "resource"):
        hashes["repacked resource"] = sha256(resource.join(payloads))
    if payloads and known.network_of(container.model.layout) == "nvidia-71":
        hashes |= {n: sha256(payloads[n]) for n in ("block0.layer0.layer", "block39.layer0.layer")}
    names = known.FILE_HASHES | known.RESOURCE_HASHES | known.RECORD_HASHES
    return [{"of": of, "sha256": h, "known_as": names.get(h)} for of, h in hashes.items() if h]


def describe(container: Container, frame: Size) -> Json:
    model = container.model
    plan = make_plan(model.layout, field_size(model.layout, frame))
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
        "network": known.network_of(model.layout),
        "resources": dict(container.networks),
        "precision": model.precision,
        "controls": sorted(model.controls),
        "blend_scale": model.blend_scale,
        "credits": model.credits,
        "hashes": _hashes(container),
        "blocks": len(blocks),
        "records": sum(len(block["records"]) for block in blocks),
        "payload_bytes": sum(block["bytes"] for block in blocks),
        "parameters": sum(block["parameters"] for block in blocks),
        "size": list(frame),
        "field": list(plan.field),
        "macs": plan.macs(),
        "layout": model.layout.to_dict(),
        "map": blocks,
    }
