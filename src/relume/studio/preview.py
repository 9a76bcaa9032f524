"""The models on offer, and the layers from which the page mixes its preview."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np

from relume.arrays import Array, size_of
from relume.errors import RelumeError
from relume.jobs.stages import MemoryBudget
from relume.media.pixels import to_float
from relume.models.base import Model
from relume.models.registry import RENDER_KINDS, as_model, shipped_models
from relume.pipeline.controls import Controls
from relume.pipeline.inputs import rendered_part
from relume.pipeline.renderer import Renderer
from relume.resample import reweighted
from relume.studio.library import Item, read_mask

EDIT_UNIT = 255 * 128  # what an edit of 1 is in the layers; page/mix.js has the same
_CACHE_BYTES = 256 << 20
_HELD = 90  # bytes a pixel beside the renderer's: the frame, its edit, and the layers in two forms


class EngineOptions(TypedDict):
    device: str
    backend: str
    precision: str | None
    threads: int | None


def _as_listed(source: str) -> str:
    """A shipped model has two names, and is listed by the shorter."""
    shipped = shipped_models(*RENDER_KINDS)
    same = (name for name, path in shipped.items() if path == shipped.get(source))
    return min(same, key=len, default=source)


class Models:
    """The models that the page may choose from, since it never names a path of its own.

    Those given come first, and then the shipped ones that can run here. Each is listed under what
    `--model` takes for it.
    """

    def __init__(self, given: Sequence[str], options: EngineOptions) -> None:
        self.loaded = {source: as_model(source) for source in map(_as_listed, given)}
        shipped = map(_as_listed, ["default", *sorted(shipped_models(*RENDER_KINDS))])
        for source in dict.fromkeys(shipped):
            model = as_model(source)
            if model.is_runnable():
                self.loaded.setdefault(source, model)
        self.options = options

    def __getitem__(self, source: str) -> Model:
        if source not in self.loaded:
            raise RelumeError(
                f"The studio has no model {source!r:.80}. Start it with --model to add one."
            )
        return self.loaded[source]


def edit_layers(renderer: Renderer, frame: Array, controls: Controls, mask: Array | None) -> Array:
    """[2, H, W, 3] int16: the edit, and its broad part. Detail and colour only weigh these two."""
    colour = np.clip(np.nan_to_num(to_float(frame[..., :3])), 0, 1)
    plain = replace(controls, detail=1, colour=1)
    edit = renderer.render(colour, controls=plain, mask=mask, reset=True) - colour
    layers = np.zeros((2, *edit.shape), "<i2")
    layers[0] = np.rint(edit * EDIT_UNIT)
    left, top, width, height = rendered_part(size_of(frame), controls)
    inside = np.s_[top : top + height, left : left + width]
    part = np.ascontiguousarray(edit[inside])
    broad = reweighted(part, detail=0, colour=1, repeats=controls.wrap)
    layers[1][inside] = np.rint(broad * EDIT_UNIT)
    if mask is not None:
        layers[1][mask[..., 0] == 0] = 0  # as in a render, the blur does not reach what is kept out
    return layers


class Previews:
    """Keeps the chosen model's engine, and the latest results. Call `edit` one at a time."""

    def __init__(self, models: Models) -> None:
        self._models = models
        first = next(iter(models.loaded))
        self._engine = first, Renderer(models[first], **models.options)
        self._edits: OrderedDict[object, bytes] = OrderedDict()
        self._frame: tuple[tuple[str, int], Array] | None = None
        self._decoding = threading.Lock()

    def frame(self, item: Item, index: int) -> Array:
        with self._decoding:
            if not self._frame or self._frame[0] != (item.id, index):
                self._frame = (item.id, index), item.source.frame(index)
            return self._frame[1]

    def edit(self, item: Item, index: int, model: str, controls: Controls) -> bytes:
        with item.mask.lock:
            key = item.id, index, model, controls, item.mask.path
            if key in self._edits:
                self._edits.move_to_end(key)
                return self._edits[key]
            mask = read_mask(item.mask.path) if item.mask.path else None
        if self._engine[0] != model:
            self._engine = model, Renderer(self._models[model], **self._models.options)
        renderer = self._engine[1]
        MemoryBudget([renderer], controls).check(item.name, item.source.size, _HELD, history=False)
        layers = edit_layers(renderer, self.frame(item, index), controls, mask)
        self._edits[key] = layers.tobytes()
        while len(self._edits) > 1 and sum(map(len, self._edits.values())) > _CACHE_BYTES:
            self._edits.popitem(last=False)
        return self._edits[key]
