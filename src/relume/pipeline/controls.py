"""The settings that a user turns."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args

import numpy as np

from relume.errors import RelumeError
from relume.limits import MAX_SIDE, SEEDS

Rect = tuple[int, int, int, int]  # left, top, width, height
MaskBlend = Literal["replace", "mean", "min", "max"]
MASK_BLENDS: tuple[MaskBlend, ...] = ("replace", "mean", "min", "max")  # the original's 0 to 3
EditFilter = Literal["guided", "bilinear"]
Scale = float | Literal["auto"]

RANGES = {
    "intensity": (0, 2),
    "tone": (0, 2),
    "structure": (0, 2),
    "skin": (0, 2),
    "detail": (0, 2),
    "colour": (0, 2),
    "scale": (0.1, 4),
}
WHOLE_RANGES = {
    "style": (0, 2),
    "working_size": (16, MAX_SIDE),
    "passes": (1, 10),
    "seed": (0, SEEDS - 1),
}
WORDS = {"mask_blend": MASK_BLENDS, "edit_filter": get_args(EditFilter), "scale": ("auto",)}
SWITCHES = ("auto_mask", "wrap", "ui_correction", "enabled", "reset")
RECTS = ("rect", "mask_rect", "motion_rect", "ui_rect")
_OPTIONAL = {"skin", "auto_mask", "working_size", *RECTS}
_MOST_MOTION_SCALE = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Controls:
    """How to change an image. docs/controls.md says more of each.

    intensity, 0 to 2: scales the finished edit. 0 returns the input.
    tone, 0 to 2: broad light and shade. Like the next, it is meant for 0 to 1.
    structure, 0 to 2: fine relief and detail.
    style: 0 standard, 1 natural, 2 cinematic. The last two add a colour grade.
    skin, 0 to 2: structure on characters. None, or a negative number, follows `structure`.
    auto_mask: have the network find the characters. None turns it on if `skin` is set.
    mask_blend: how a mask meets the automatic one: "replace", "mean", "min" or "max".
    detail, colour, 0 to 2: scale the fine part and the broad part of the finished edit.
    scale, 0.1 to 4: the size at which the network works. Its edit is laid over the full frame.
        "auto" is 1, except that our own models work at 1080 lines on a frame of over 1200.
    working_size: the longer side in pixels that `scale` multiplies, in place of the frame's own.
    edit_filter: how a smaller edit is enlarged: "guided" by the frame's edges, or "bilinear".
    passes, 1 to 10: run again on the result.
    wrap: the frame repeats, and its edges must still join.
    seed: offsets the counter that seeds the noise.
    ui_correction: False ignores the `ui` and `backbuffer` images.
    enabled: False returns the input and drops the history.
    reset: start afresh at every frame.
    motion_scale: multiplies supplied motion, across and down.
    rect: left, top, width and height of the part to render. A size of 0 reaches to the edge.
    mask_rect, motion_rect, ui_rect: the part of that image to stretch over the part rendered.
    """

    intensity: float = 1.0
    tone: float = 1.0
    structure: float = 1.0
    style: int = 0
    skin: float | None = None
    auto_mask: bool | None = None
    mask_blend: MaskBlend = "replace"
    detail: float = 1.0
    colour: float = 1.0
    scale: Scale = "auto"
    working_size: int | None = None
    edit_filter: EditFilter = "guided"
    passes: int = 1
    wrap: bool = False
    seed: int = 0
    ui_correction: bool = True
    enabled: bool = True
    reset: bool = False
    motion_scale: tuple[float, float] = (1.0, 1.0)
    rect: Rect | None = None
    mask_rect: Rect | None = None
    motion_rect: Rect | None = None
    ui_rect: Rect | None = None

    def __post_init__(self) -> None:
        # Plain Python values are stored, so that equal controls compare, hash and save alike.
        for name, value in vars(self).items():
            object.__setattr__(self, name, _checked(name, value))


def weighs_bands(controls: Controls) -> bool:
    return (controls.detail, controls.colour) != (1, 1)


def _within(value: Any, kind: type, least: float, greatest: float) -> bool:
    return isinstance(value, kind) and bool(least <= value <= greatest)  # type: ignore[operator]


def _all_within(values: Any, count: int, kind: type, least: float, greatest: float) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) == count
        and all(_within(value, kind, least, greatest) for value in values)
    )


def _checked(name: str, value: Any) -> object:
    def refuse(wanted: str) -> NoReturn:
        raise RelumeError(f"{name} is {value!r:.60}. Give {wanted}.")

    if value is None and name in _OPTIONAL:
        return None
    if isinstance(value, str) and value in WORDS.get(name, ()):
        return value
    if name == "skin" and isinstance(value, numbers.Real) and value < 0:  # as in the original
        return None
    if name in RANGES:
        if not _within(value, numbers.Real, *RANGES[name]):
            number = "a number from {} to {}".format(*RANGES[name])
            refuse(", or ".join([number, *WORDS.get(name, ())]))
        return float(value)
    if name in WHOLE_RANGES:
        if not _within(value, numbers.Integral, *WHOLE_RANGES[name]):
            refuse("a whole number from {} to {}".format(*WHOLE_RANGES[name]))
        return int(value)
    if name in SWITCHES:
        if not (isinstance(value, np.bool_) or _within(value, numbers.Integral, 0, 1)):
            refuse("true or false")
        return bool(value)
    if name in RECTS:
        if not _all_within(value, 4, numbers.Integral, 0, MAX_SIDE):
            refuse(f"left, top, width and height, as whole numbers from 0 to {MAX_SIDE}")
        return tuple(map(int, value))
    if name == "motion_scale":
        if not _all_within(value, 2, numbers.Real, -_MOST_MOTION_SCALE, _MOST_MOTION_SCALE):
            refuse(f"two numbers, across and down, of either sign and up to {_MOST_MOTION_SCALE}")
        return tuple(map(float, value))
    refuse(f"one of {', '.join(WORDS[name])}")
