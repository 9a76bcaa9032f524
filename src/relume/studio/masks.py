"""A painted control mask. Each state is a PNG that `--mask` takes, so undo is a step back."""

import threading
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.geometry import Size
from relume.limits import MAX_SIDE
from relume.studio.schemas import Stroke

UNDO_STEPS = 100
CHANNELS = {"all": slice(0, 3), "tone": slice(1, 2), "structure": slice(2, 3)}
_SUBPIXEL_BITS = 4


def painted(mask: Array, stroke: Stroke) -> Array:
    """Changes `mask`, [H, W, 3] uint8. Only the box around the stroke is worked on."""
    reach, size = int(stroke.radius) + 2, np.array(mask.shape[1::-1])
    points = np.clip(stroke.points, -4 * MAX_SIDE, 4 * MAX_SIDE) - 0.5
    # The box reaches past the image, as a brush whose centre is outside still paints the edge.
    low = np.maximum(points.min(0).astype(int) - reach, -reach)
    high = np.minimum(points.max(0).astype(int) + reach, size + reach)
    (left, top), (right, bottom) = np.maximum(low, 0), np.minimum(high, size)
    if left >= right or top >= bottom:
        return mask
    path = np.ones((high - low)[::-1], np.uint8)
    line = np.round((np.vstack([points[:1], points]) - low) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.polylines(path, [line], False, (0,), shift=_SUBPIXEL_BITS)
    distance = cv2.distanceTransform(path, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    distance = distance[top - low[1] : bottom - low[1], left - low[0] : right - low[0], None]
    fade = np.clip((stroke.radius + 0.5 - distance) / max(1, stroke.softness * stroke.radius), 0, 1)
    cover = stroke.opacity * fade * fade * (3 - 2 * fade)
    part = mask[top:bottom, left:right, CHANNELS[stroke.channels]]
    part[:] = np.round(part + cover * (np.float32(0 if stroke.protects else 255) - part))
    return mask


def read_mask(path: Path) -> Array:
    with Image.open(path) as image:
        return np.array(image)


class Mask:
    def __init__(self, folder: Path, size: Size) -> None:
        self._folder, self._size = folder, size
        self._states: list[Path | None] = [None]  # None is all white, which is no mask
        self._at = self._written = 0
        self.lock = threading.Lock()  # while it is held, `path` stays

    @property
    def path(self) -> Path | None:
        return self._states[self._at]

    def describe(self) -> dict[str, object]:
        with self.lock:
            return {
                "version": self.path and self.path.stem,
                "canUndo": self._at > 0,
                "canRedo": self._at < len(self._states) - 1,
            }

    def paint(self, stroke: Stroke) -> None:
        self._change(lambda mask: painted(mask, stroke))

    def invert(self, channels: slice) -> None:
        def inverted(mask: Array) -> Array:
            mask[..., channels] ^= 255
            return mask

        self._change(inverted)

    def clear(self) -> None:
        self._change(lambda mask: np.full_like(mask, 255))

    def step(self, by: int) -> None:
        """-1 is undo, and 1 redo."""
        with self.lock:
            self._at = min(max(self._at + by, 0), len(self._states) - 1)

    def _change(self, change: Callable[[Array], Array]) -> None:
        with self.lock:
            blank = (self._size.height, self._size.width, 3)
            old = read_mask(self.path) if self.path else np.full(blank, 255, np.uint8)
            new, path = change(old.copy()), None
            if np.array_equal(new, old):
                return
            if new.min() < 255:
                self._written += 1
                path = self._folder / f"mask-{self._written}.png"
                Image.fromarray(new).save(path, compress_level=1)
            kept = [*self._states[: self._at + 1][-UNDO_STEPS:], path]
            for dropped in filter(None, set(self._states) - set(kept)):
                dropped.unlink()
            self._states, self._at = kept, len(kept) - 1
