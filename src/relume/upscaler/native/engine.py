"""One stream's frame loop on the CPU kernels."""

import threading
from collections.abc import Mapping

import numpy as np

from relume.arrays import Array
from relume.engines.base import enough_memory
from relume.engines.native import _kernels
from relume.engines.native.engine import instruction_set
from relume.engines.native.recycling import Recycler
from relume.engines.native.team import Team
from relume.upscaler.layout import LEAST_MEAN, MIDDLE_GREY
from relume.upscaler.model import UpscalerModel
from relume.upscaler.native.buffers import Sides, State, Workspace
from relume.upscaler.native.packing import pack_detail, pack_stages


class _Stream:
    """A frame reads `last` and writes `spare`, so one that is interrupted changes nothing."""

    def __init__(self, workspace: Workspace, render: Sides, size: Sides) -> None:
        self.workspace, self.sizes = workspace, (render, size)
        self.last, self.spare = State(render, size), State(render, size)
        self.started = False


class NativeEngine:
    backend, device, precision = "native", "cpu", "float"

    def __init__(self, model: UpscalerModel, threads: int) -> None:
        self.threads, self.isa, self._layout = threads, instruction_set(), model.layout
        self._kernels, self._team = _kernels.UpscalerStages(self.isa), Team(threads)
        weights = model.weights()
        self._stages = pack_stages(model.layout, weights, self.isa)
        self._detail = pack_detail(weights, self.isa) if model.layout.residual else None
        self._stream: _Stream | None = None
        self._outputs = Recycler()
        self._one_frame = threading.Lock()

    def _stream_for(self, render: Sides, size: Sides) -> _Stream:
        if self._stream is None or self._stream.sizes != (render, size):
            self._stream = None  # free the old before making the new
            self._stream = _Stream(Workspace(self._layout, render), render, size)
        return self._stream

    def _exposure(self, colour: Array) -> float:
        mean = self._kernels.brightness(self._team.pool, colour)
        return MIDDLE_GREY / max(mean, LEAST_MEAN)

    def run_network(self, workspace: Workspace, odd: bool) -> None:
        """From the workspace's inputs to its predictions."""
        for (block, kernel), route in zip(self._stages, workspace.routes, strict=True):
            places = route.source, route.target, route.grid
            self._kernels.block(self._team.pool, kernel, *places, block.shifts(odd), route.skip)

    def step(
        self,
        colour: Array,
        motion: Array | None,
        depth: Array | None,
        jitter: tuple[float, float],
        *,
        size: tuple[int, int],
        hdr: bool,
        reset: bool,
    ) -> Array:
        with self._one_frame, enough_memory(f"a {size[1]}x{size[0]} frame", "Lower the factor"):
            stream = self._stream_for((colour.shape[0], colour.shape[1]), size)
            old, now = stream.last, stream.spare
            reset = reset or not stream.started or hdr != old.hdr
            now.jitter, now.hdr, now.odd = jitter, hdr, not (reset or old.odd)
            now.exposure = self._exposure(colour) if hdr else 1.0
            output = self._outputs.empty((*size, 3))
            arrays = {"output": output, **stream.workspace.arrays}
            arrays |= {f"old.{name}": planes for name, planes in old.planes.items()}
            arrays |= {f"now.{name}": planes for name, planes in now.planes.items()}
            frame = _kernels.UpscalerFrame(
                colour,
                motion,
                depth,
                size=size,
                hdr=bool(hdr),
                reset=bool(reset),
                jitter=jitter,
                old_jitter=old.jitter,
                exposure=now.exposure,
                old_exposure=1.0 if reset else old.exposure,
                buffers=arrays,
            )
            self._kernels.inputs(self._team.pool, frame)
            self.run_network(stream.workspace, now.odd)
            self._kernels.head(self._team.pool, frame, self._detail)
            self._kernels.canvas(self._team.pool, frame)
            stream.last, stream.spare, stream.started = now, old, True
            return output

    def export_state(self) -> dict[str, Array] | None:
        with self._one_frame:
            return self._stream.last.export() if self._stream and self._stream.started else None

    def import_state(self, state: Mapping[str, Array] | None) -> None:
        with self._one_frame:
            self._stream = None
            if state is not None:
                (height, width, _), (down, across, _) = map(
                    np.shape, (state["motion"], state["history"])
                )
                stream = self._stream_for((height, width), (down // 3 * 2, across // 3 * 2))
                stream.last.restore(state)
                stream.started = True
