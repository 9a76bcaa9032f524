"""Before and after in one picture."""

import numpy as np

from relume import resample
from relume.arrays import Array
from relume.errors import RelumeError
from relume.media.picture import to_float, to_type

LAYOUTS = ("side", "wipe")


def check(layout: str | None) -> None:
    if layout is not None and layout not in LAYOUTS:
        raise RelumeError(f"compare is {layout!r}. Choose {' or '.join(LAYOUTS)}.")


def size(layout: str | None, width: int, height: int) -> tuple[int, int]:
    """The upright width and height of what `compose` returns."""
    return (2 * width if layout == "side" else width), height


def compose(layout: str | None, before: Array, after: Array) -> Array:
    """Upright frames [H, W, C] of one type, with `before` on the left. None gives `after`.

    A smaller `before` is enlarged in a plain way.
    """
    if layout is None:
        return after
    if before.shape != after.shape:
        before = to_type(resample.smooth(to_float(before), after.shape[1::-1]), after.dtype)
    if layout == "side":
        return np.concatenate([before, after], axis=1)
    middle = before.shape[1] // 2
    result = np.concatenate([before[:, :middle], after[:, middle:]], axis=1)
    # Black is the one colour that means the same in every transfer function.
    result[:, max(0, middle - 1 - before.shape[1] // 1500) : middle, :3] = 0
    return result
