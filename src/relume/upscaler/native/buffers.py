"""The memory of one stream. native/upscaler/contract.h describes `Tokens` and `Planes`."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.engines.native.buffers import aligned
from relume.upscaler.layout import DETAIL_SCALE, FIELD, INPUTS, Layout

Sides = tuple[int, int]  # height, width


def _planes(height: int, width: int, count: int) -> tuple[int, int, int]:
    return height, count, _kernels.stride_for(width)


def _overlaid(*groups: list[tuple[int, ...]]) -> list[list[Array]]:
    """Arrays of these shapes. The groups share their memory, so only one can be in use."""
    memory = aligned((max(sum(map(math.prod, group)) for group in groups),))

    def carve(group: list[tuple[int, ...]]) -> list[Array]:
        parts = np.split(memory, list(itertools.accumulate(map(math.prod, group))))
        return [part.reshape(shape) for part, shape in zip(parts, group, strict=False)]

    return [carve(group) for group in groups]


class State:
    """What a frame leaves for the next."""

    def __init__(self, render: Sides, size: Sides) -> None:
        height, width = (side * 3 // 2 for side in size)
        self._shapes = {
            "history": (height, width, 3),
            "reduced": ((height + 1) // 2, (width + 1) // 2, 3),
            "carried": (*render, 6),  # the features, then the motion
        }
        self.planes = {name: aligned(_planes(*shape)) for name, shape in self._shapes.items()}
        self.jitter, self.exposure, self.hdr, self.odd = (0.0, 0.0), 1.0, False, False

    def _pixels(self, name: str, edge: int = 0) -> Array:
        """A view of some planes as [height, width, count]."""
        end = _kernels.MARGIN + self._shapes[name][1]
        return self.planes[name].mT[:, _kernels.MARGIN - edge : end + edge]

    def export(self) -> dict[str, Array]:
        features, motion = np.split(self._pixels("carried"), [4], 2)
        values = {name: self._pixels(name) for name in ("history", "reduced")}
        values |= {"features": features, "motion": motion, "jitter": np.array(self.jitter)}
        values |= {name: np.full(1, getattr(self, name)) for name in ("exposure", "hdr", "odd")}
        return {name: np.array(array, np.float32, order="C") for name, array in values.items()}

    def restore(self, values: Mapping[str, Array]) -> None:
        values = {**values, "carried": np.dstack([values["features"], values["motion"]])}
        edge = _kernels.EDGE
        for name in self.planes:
            pixels = self._pixels(name, edge)
            pixels[:, edge:-edge] = values[name]
            pixels[:, :edge], pixels[:, -edge:] = values[name][:, :1], values[name][:, -1:]
        self.jitter = float(values["jitter"][0]), float(values["jitter"][1])
        self.exposure = float(values["exposure"][0])
        self.hdr, self.odd = bool(values["hdr"][0]), bool(values["odd"][0])


@dataclass(frozen=True)
class Route:
    """Where one block reads and writes."""

    source: Array
    target: Array
    grid: Sides  # of its own tokens
    skip: Array | None = None  # added to what is written; it may be the target


class Workspace:
    """What a frame is worked in. Nothing in it outlasts the frame."""

    def __init__(self, layout: Layout, render: Sides) -> None:
        height, width = (-(-side // FIELD) * FIELD for side in render)
        grids = [(height // step, width // step) for step in (2, 4, 8)]
        shapes = [(*grid, channels) for grid, channels in zip(grids, layout.widths, strict=True)]
        drawn = _planes(DETAIL_SCALE * render[0], DETAIL_SCALE * render[1], 3)
        (fine, medium, *coarse), detail = _overlaid([*shapes, shapes[2]], [drawn] * layout.residual)
        [inputs], [predictions] = _overlaid([(*render, INPUTS)], [(*render, _kernels.PREDICTIONS)])
        self.arrays = {"inputs": inputs, "predictions": predictions}
        self.arrays["samples"] = aligned(_planes(*render, _kernels.SAMPLE_PLANES))
        if layout.residual:
            [self.arrays["detail"]] = detail
        middle = [medium, *(coarse[i % 2] for i in range(layout.depth - 1))]
        # No block can work in place, and a lone middle block reads the very skip that it adds to.
        joined = medium if layout.depth > 1 else aligned(medium.shape)
        self.routes = [
            Route(inputs, fine, grids[0]),
            Route(fine, medium, grids[1]),
            *(Route(source, target, grids[2]) for source, target in itertools.pairwise(middle)),
            Route(middle[-1], joined, grids[2], skip=medium),
            Route(joined, fine, grids[1], skip=fine),
            Route(fine, predictions, grids[0]),
        ]
