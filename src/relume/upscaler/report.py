"""What `relume inspect` shows of an upscaler."""

import contextlib
import hashlib
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.network.geometry import Size, round_up
from relume.upscaler import store
from relume.upscaler.layout import FIELD, HEAD_WIDTH, WINDOW, Layout
from relume.weights.store import opened

# The pixels to a token, of each stage. The residual's perceptron sees each pixel.
_AREAS = {"detail": 1, "embed": 4, "encoder1": 4, "decoder1": 4, "head": 4}
_AREAS |= {"merge1": 16, "encoder2": 16, "decoder2": 16, "expand1": 16}
_COARSEST = 64


def located(source: str) -> Path | None:
    """The file of the upscaler that `source` names, if it names one."""
    if shipped := store.shipped_upscalers().get(source):
        return shipped
    if os.path.isfile(source):  # noqa: PTH113  (pathlib raises on a name that is too long)
        with contextlib.suppress(OSError, RelumeError), opened(Path(source)) as file:
            if (file.metadata() or {}).get("format") == store.FORMAT:
                return Path(source)
    return None


def macs_per_pixel(layout: Layout) -> float:
    total = 0.0
    for name, shape in layout.shapes().items():
        work = math.prod(shape) if len(shape) == 2 else 0
        if name.endswith("table"):  # each head mixes a window's values, and attention scores them
            work = shape[0] * WINDOW**2 * HEAD_WIDTH * (1 + (".attention." in name))
        total += work / _AREAS.get(name.partition(".")[0], _COARSEST)
    return total


def describe(path: Path, frame: Size) -> dict[str, Any]:
    model = store.load_upscaler(path)
    layout, field = model.layout, Size(*(round_up(side, FIELD) for side in frame))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "container": store.FORMAT,
        "model": model.name,
        "sha256": digest,
        "layout": layout.to_dict(),
        "parameters": sum(tensor.size for tensor in model.tensors.values()),
        "payload_bytes": sum(tensor.nbytes for tensor in model.tensors.values()),
        "size": frame,
        "field": field,
        "macs": round(field.area * macs_per_pixel(layout)),
        "credits": model.credits,
        "map": [
            asdict(block)
            | {"parameters": sum(map(math.prod, block.shapes(layout.table_mixer).values()))}
            for block in layout.blocks
        ],
    }
