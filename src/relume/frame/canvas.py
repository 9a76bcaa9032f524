"""The picture that the network works on: the frame, scaled and perhaps padded with itself.

`filters` is imported where it is used: OpenCV is slow to import, and a plain render needs none.
"""

from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.frame import wrap
from relume.frame.controls import Controls
from relume.frame.guides import size_of
from relume.limits import check_size
from relume.network.geometry import Size


@dataclass(frozen=True)
class Canvas:
    source: Size  # of the rendered part of the frame
    scaled: Size
    repeats: bool

    @classmethod
    def fit(cls, source: Size, controls: Controls) -> "Canvas":
        factor = controls.scale * (controls.working_size or max(source)) / max(source)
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

    def scale(self, colour: Array) -> Array:
        if self.scaled == self.source:
            return colour
        from relume.frame import filters

        if self.shrinks:
            return filters.area_mean(colour, self.scaled).clip(0, 1)
        return filters.lanczos(colour, self.scaled, repeats=self.repeats).clip(0, 1)

    def pad(self, scaled: Array) -> Array:
        return wrap.padded(scaled) if self.repeats else scaled

    def shares(self, shares: Array | None) -> Array | None:
        """A mask or a confidence, of either size, on the canvas."""
        if shares is None:
            return None
        if size_of(shares) != self.scaled:
            from relume.frame import filters

            shares = (filters.area_mean if self.shrinks else filters.nearest)(shares, self.scaled)
        return self.pad(shares)

    def scale_motion(self, vectors: Array) -> Array:
        """Motion of either size, in pixels of the scaled picture."""
        if size_of(vectors) == self.scaled:
            return vectors
        from relume.frame import filters

        factors = np.divide(self.scaled, self.source).astype(np.float32)
        return filters.bilinear(np.clip(vectors, -1e20, 1e20), self.scaled) * factors

    def edit_at_source(self, edit: Array) -> Array:
        """Only the edit is resampled, so the frame keeps all its own detail."""
        if self.repeats:
            edit = wrap.folded(edit)
        if self.scaled == self.source:
            return edit
        from relume.frame import filters

        if self.shrinks:
            return filters.bilinear(edit, self.source, repeats=self.repeats)
        if not any(np.mod(self.scaled, self.source)):
            return filters.area_mean(edit, self.source)
        return filters.lanczos(edit, self.source, repeats=self.repeats)
