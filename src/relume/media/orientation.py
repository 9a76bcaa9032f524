"""Turning stored pixels upright for the network, and back again for the file."""

from dataclasses import dataclass

from relume.arrays import Array


@dataclass(frozen=True)
class Orientation:
    """What a viewer does to the stored pixels: a transposition first, then the flips."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_exif(cls, code: object) -> "Orientation":
        return cls(code in (5, 6, 7, 8), code in (2, 3, 6, 7), code in (3, 4, 7, 8))

    @classmethod
    def from_display_matrix(cls, matrix: list[int]) -> "Orientation":
        """FFmpeg's 3x3 matrix shows the stored (x, y) at (a x + c y, b x + d y)."""
        a, b, _, c, d = matrix[:5]
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def _flip(self, pixels: Array) -> Array:
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]

    def upright(self, pixels: Array) -> Array:
        return self._flip(pixels.swapaxes(0, 1) if self.transpose else pixels)

    def stored(self, pixels: Array) -> Array:
        return self._flip(pixels).swapaxes(0, 1) if self.transpose else self._flip(pixels)
