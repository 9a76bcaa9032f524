"""The pictures that guide a render (motion, mask and UI), fitted to the part that is rendered."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from relume.errors import RelumeError
from relume.frame import checks
from relume.frame.controls import Controls, Rect
from relume.frame.either import Picture, beside, copied, library, taken
from relume.network.geometry import Size


def size_of(picture: Picture) -> Size:
    return Size(picture.shape[1], picture.shape[0])


def _filled_in(rect: Rect | None, size: Size) -> Rect:
    left, top, width, height = rect or (0, 0, 0, 0)
    return left, top, width or size.width - left, height or size.height - top


def rendered_part(frame: Size, controls: Controls) -> Rect:
    left, top, width, height = part = _filled_in(controls.rect, frame)
    if not (0 < width <= frame.width - left and 0 < height <= frame.height - top):
        raise RelumeError(
            f"rect is {controls.rect}, which leaves the {frame} frame. Give the left, top, width "
            "and height of a part inside it."
        )
    return part


def _fit(
    name: str, picture: Picture, own: Rect | None, frame: Size, part: Rect
) -> tuple[Picture, tuple[float, float]]:
    """The nearest texel for each pixel of `part`, and how many pixels a texel spans."""
    size = size_of(picture)
    if own is None:
        # Another shape is more likely the wrong file than a picture that is meant to be stretched.
        if abs(size.width * frame.height - size.height * frame.width) >= max(frame):
            raise RelumeError(
                f"The {name} is {size}, and the frame is {frame}. Give one of shape "
                f"{[*frame[::-1], *[2] * (name == 'motion')]} or of the same proportions, or "
                f"stretch it by setting {name}_rect to 0 0 0 0."
            )
        source, covered, first = (0, 0, *size), tuple(frame), part[:2]
    else:
        if own[0] >= size.width or own[1] >= size.height:
            raise RelumeError(
                f"{name}_rect is {own}, which starts outside the {size} {name}. Move it inside."
            )
        source, covered, first = _filled_in(own, size), part[2:], (0, 0)
    for axis in (1, 0):  # down, then across
        pixels = first[axis] + np.arange(part[2 + axis])
        texels = source[axis] + source[2 + axis] * (2 * pixels + 1) // (2 * covered[axis])
        if not np.array_equal(texels, np.arange(size[axis])):
            picture = taken(picture, texels.clip(max=size[axis] - 1), 1 - axis)
    return picture, (covered[0] / source[2], covered[1] / source[3])


@dataclass(frozen=True)
class Guides:
    """Each is float32, and of the rendered part's size."""

    motion: Picture | str | None  # [H, W, 2] pixels, or "estimate"
    mask: Picture | None  # [H, W, 3]
    ui: Picture | None  # [H, W] opacity

    def edit_shares(self) -> Picture | None:
        """The mask with its red, the share of the edit that each pixel gets, faded under the UI."""
        if self.ui is None:
            return self.mask
        xp = library(self.ui)
        shares = (
            xp.stack([xp.ones_like(self.ui)] * 3, -1) if self.mask is None else copied(self.mask)
        )
        shares[..., 0] *= 1 - self.ui
        return shares

    def moved(self, move: Callable[[Picture], Picture]) -> "Guides":
        pictures = self.motion, self.mask, self.ui
        return Guides(*(p if p is None or isinstance(p, str) else move(p) for p in pictures))


def fitted_guides(
    frame: Size, part: Rect, controls: Controls, motion: object, mask: object, ui: object
) -> Guides:
    """Check a caller's arrays, and fit them to the rendered part."""
    vectors: Picture | str | None = None
    if isinstance(motion, str) and motion == "estimate":
        vectors = motion
    elif motion is not None:
        steps, texel = _fit(
            "motion", checks.checked_motion(motion), controls.motion_rect, frame, part
        )
        factors = np.multiply(texel, controls.motion_scale).astype(np.float32)
        # Bounded, so that no product overflows. Such a step is far off screen either way.
        vectors = (
            steps if (factors == 1).all() else steps.clip(-1e20, 1e20) * beside(steps, factors)
        )
    shares = opacity = None
    if mask is not None:
        shares, _ = _fit("mask", checks.checked_mask(mask), controls.mask_rect, frame, part)
    if ui is not None:
        opacity, _ = _fit("ui", checks.checked_ui(ui), controls.ui_rect, frame, part)
    return Guides(vectors, shares, opacity)
