"""The picture that the network works on: the frame, scaled and perhaps padded with itself."""

import importlib
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from relume.engines import EXACT_PRECISIONS
from relume.frame import wrap
from relume.frame.controls import Controls
from relume.frame.either import Picture, beside, contiguous, is_tensor
from relume.frame.guides import rendered_part, size_of
from relume.limits import check_size
from relume.network.geometry import Size
from relume.network.layout import Layout

# On the frame's shorter side. Shrinking 1200 lines to 1080 would blur them, and save little.
WORKING_LINES, MOST_LINES = 1080, 1200


def filters_for(picture: Picture) -> ModuleType:
    """Imported only now: OpenCV is slow to import, and a plain render needs no filter."""
    return importlib.import_module(f"relume.frame.{'tensor_' * is_tensor(picture)}filters")


def scale_for(frame: Size, controls: Controls, layout: Layout, precision: str) -> float:
    """`controls.scale` as a number.

    The shorter side says how large things are drawn, since a wider frame only shows more of them.
    The whole frame counts, so that a part of it gets the same look.
    """
    if controls.scale != "auto":
        return controls.scale
    as_the_original = layout.field == "nvidia" or precision in EXACT_PRECISIONS
    if as_the_original or controls.working_size or min(frame) <= MOST_LINES:
        return 1.0
    return WORKING_LINES / min(frame)


@dataclass(frozen=True)
class Canvas:
    source: Size  # of the rendered part of the frame
    scaled: Size
    repeats: bool

    @classmethod
    def fit(cls, frame: Size, controls: Controls, layout: Layout, precision: str) -> "Canvas":
        source = Size(*rendered_part(frame, controls)[2:])
        scale = scale_for(frame, controls, layout, precision)
        factor = scale * (controls.working_size or max(source)) / max(source)
        scaled = Size(*(max(1, int(side * factor + 0.5)) for side in source))
        canvas = cls(source, scaled, controls.wrap)
        check_size(f"With this scale and padding, the {source} frame", *canvas.size)
        return canvas

    @property
    def size(self) -> Size:
        return Size(*(side + 2 * wrap.MARGIN * self.repeats for side in self.scaled))

    @property
    def shrinks(self) -> bool:
        return self.scaled.area < self.source.area

    @property
    def is_source(self) -> bool:
        return self.scaled == self.source and not self.repeats

    def scale(self, colour: Picture) -> Picture:
        if self.scaled == self.source:
            return colour
        filters = filters_for(colour)
        if self.shrinks:
            return filters.area_mean(colour, self.scaled).clip(0, 1)
        return filters.lanczos(colour, self.scaled, repeats=self.repeats).clip(0, 1)

    def pad(self, scaled: Picture) -> Picture:
        return wrap.padded(scaled) if self.repeats else scaled

    def shares(self, shares: Picture | None) -> Picture | None:
        """A mask or a confidence, of either size, on the canvas."""
        if shares is None:
            return None
        if size_of(shares) != self.scaled:
            filters = filters_for(shares)
            shares = (filters.area_mean if self.shrinks else filters.nearest)(shares, self.scaled)
        return self.pad(shares)

    def scale_motion(self, vectors: Picture) -> Picture:
        """Motion of either size, in pixels of the scaled picture."""
        if size_of(vectors) == self.scaled:
            return vectors
        factors = beside(vectors, np.divide(self.scaled, self.source).astype(np.float32))
        return filters_for(vectors).bilinear(vectors.clip(-1e20, 1e20), self.scaled) * factors

    def unpad(self, picture: Picture) -> Picture:
        inner = slice(wrap.MARGIN, -wrap.MARGIN)
        return contiguous(picture[inner, inner]) if self.repeats else picture

    def fold(self, edit: Picture) -> Picture:
        return wrap.folded(edit) if self.repeats else edit

    def edit_at_source(self, edit: Picture) -> Picture:
        """A folded edit, resampled with no regard to the frame."""
        if self.scaled == self.source:
            return edit
        filters = filters_for(edit)
        if self.shrinks:
            return filters.bilinear(edit, self.source, repeats=self.repeats)
        if not any(np.mod(self.scaled, self.source)):
            return filters.area_mean(edit, self.source)
        return filters.lanczos(edit, self.source, repeats=self.repeats)
