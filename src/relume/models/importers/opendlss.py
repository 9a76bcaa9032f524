"""OpenDLSS-NR's model folder: a manifest, and the records laid end to end in stage files."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from relume.errors import RelumeError
from relume.models.importers import records
from relume.models.importers.container import (
    Bytes,
    Container,
    check_bytes,
    check_sha256,
    file_inside,
    mapped,
    sha256,
)
from relume.models.renderer.layout import Layout
from relume.models.renderer.plan import Block, blocks_of

T = TypeVar("T")
_MAX_STAGES = 200  # each is an open file; known folders have 11


def _get(entry: object, key: str, kind: type[T]) -> T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise RelumeError(f"In its manifest, {key!r} is missing or wrong: {repr(value)[:80]}.")
    return value


def _listed(manifest: object, section: str, key: str, limit: int) -> dict[str, dict[str, Any]]:
    entries = _get(manifest, section, list)
    if len(entries) > limit:
        raise RelumeError(f"Its manifest lists {len(entries)} {section}, and the limit is {limit}.")
    found = {}
    for entry in entries:
        numbered = isinstance(entry, dict) and type(entry.get(key)) is int
        name = str(entry[key]) if numbered else _get(entry, key, str)
        if name in found:
            raise RelumeError(f"Its manifest lists {name[:80]!r} twice.")
        found[name] = entry
    return found


def read_records(folder: Path, manifest: dict[str, Any]) -> dict[str, memoryview]:
    """Each record's payload. The whole manifest is checked before any stage file is read."""
    stages = _listed(manifest, "stages", "id", _MAX_STAGES)
    tensors = _listed(manifest, "tensors", "name", records.MAX_RECORDS)
    paths = {id: file_inside(folder / "model", _get(s, "file", str)) for id, s in stages.items()}
    sizes = {path: path.stat().st_size for path in paths.values()}
    check_bytes("Its model folder", sum(sizes[path] for path in paths.values()))
    for id, path in paths.items():
        if (listed := _get(stages[id], "packedByteLength", int)) != sizes[path]:
            raise RelumeError(f"{path.name} has {sizes[path]:,} bytes, not the listed {listed:,}.")
    spans = []
    for name, tensor in tensors.items():
        if (id := str(tensor.get("stage"))) not in paths:
            raise RelumeError(f"Record {name[:80]!r} is in {id[:80]!r}, which is not a stage.")
        start = _get(tensor, "stageOffset", int)
        end = start + _get(tensor, "byteLength", int)
        if end > sizes[paths[id]]:
            raise RelumeError(f"Record {name[:80]!r} runs past the end of {paths[id].name}.")
        spans.append((paths[id], start, end, name))
    for (path, _, end, name), (other, start, _, later) in itertools.pairwise(sorted(spans)):
        if path == other and start < end:
            raise RelumeError(f"Records {name[:80]!r} and {later[:80]!r} overlap in {path.name}.")
    data = {path: memoryview(mapped(path) if size else b"") for path, size in sizes.items()}
    for id, path in paths.items():
        check_sha256(path.name, data[path], _get(stages[id], "sha256", str))
    found = {name: data[path][start:end] for path, start, end, name in spans}
    for name, tensor in tensors.items():
        if "sha256" in tensor:
            check_sha256(f"Record {name[:80]!r}", found[name], tensor["sha256"])
    return found


def read(folder: Path, manifest: dict[str, Any]) -> Container:
    listed = _get(_get(manifest, "totals", dict), "blockCount", int)
    model = records.decode(read_records(folder, manifest))
    count = len(blocks_of(model.layout))
    if listed != count:
        raise RelumeError(f"Its manifest says {listed} blocks, but lists the records of {count}.")
    return Container("opendlss", model)


def _stage(block: Block) -> str:
    if block.kind == "global":
        return f"vit{block.width}"
    return f"{'decoder' if block.entry in ('up', 'merge') else 'encoder'}{block.width}"


def files(layout: Layout, payloads: Mapping[str, Bytes]) -> dict[str, bytes]:
    """A model folder's files, by their paths within it."""
    stages: dict[str, bytearray] = {}
    tensors, id = [], ""
    for block in blocks_of(layout):
        id = id if id.startswith("decoder") and block.entry == "none" else _stage(block)
        stage = stages.setdefault(id, bytearray())
        for name in sorted(n for n in payloads if n.startswith(f"block{block.index}.")):
            _, layer, parameter = name.split(".")
            tensors.append(
                {
                    "name": name,
                    "block": block.index,
                    "layer": int(layer.removeprefix("layer")),
                    "parameter": parameter,
                    "stage": id,
                    "stageOffset": len(stage),
                    "byteLength": len(payloads[name]),
                    "sha256": sha256(payloads[name]),
                }
            )
            stage += payloads[name]
    written = {id: bytes(stages.pop(id)) for id in list(stages)}
    manifest = {
        "format": "OpenDLSS-NR-packed-layer-stages",
        "schemaVersion": 1,
        "totals": {
            "blockCount": len(blocks_of(layout)),
            "stageCount": len(written),
            "tensorCount": len(tensors),
            "packedByteLength": sum(map(len, written.values())),
        },
        "stages": [
            {"id": id, "file": f"stages/{id}.bin", "packedByteLength": len(d), "sha256": sha256(d)}
            for id, d in written.items()
        ],
        "tensors": tensors,
    }
    stage_files = {f"model/stages/{id}.bin": data for id, data in written.items()}
    return stage_files | {"manifest.json": json.dumps(manifest, indent=1).encode()}
