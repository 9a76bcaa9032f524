"""The per-pixel work around the network, in NumPy. `native.py` is its fast twin."""

from typing import TYPE_CHECKING

import numpy as np

from relume.arrays import Array
from relume.engines.base import Engine, FrameInputs
from relume.frame.lanes import make_lanes
from relume.network.geometry import field_size

if TYPE_CHECKING:
    from relume.frame.flow import Motion


def catmull_rom(f: Array) -> tuple[Array, Array, Array, Array]:
    alpha = -f / 2 + f**2 - f**3 / 2
    beta = 1 - 2.5 * f**2 + 1.5 * f**3
    delta = -(f**2) / 2 + f**3 / 2
    return alpha, beta, 1 - alpha - beta - delta, delta


def _taps(position: Array, length: int) -> list[tuple[Array, Array]]:
    """The low, middle and high tap along one axis: where each lies, and its weight."""
    k = np.floor(position)
    alpha, beta, gamma, delta = catmull_rom(position - k)
    taps = (k - 1, alpha), (k + gamma / (beta + gamma), beta + gamma), (k + 2, delta)
    return [(np.clip(at, 0, length - 1), weight[..., None]) for at, weight in taps]


def _bilinear(picture: Array, x: Array, y: Array) -> Array:
    height, width = picture.shape[:2]
    left, top = x.astype(int), y.astype(int)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = (
        picture[r, left] * (1 - across) + picture[r, right] * across for r in (top, bottom)
    )
    return upper * (1 - down) + lower * down


class Pixels:
    """One frame's steps, in order. Pictures are [H, W, 3] float32 unless called `frame`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def to_colour(self, frame: Array) -> Array:
        """What the network is shown: RGB clamped to 0..1, with NaN as 0."""
        white = 1 if frame.dtype == np.float32 else np.iinfo(frame.dtype).max
        return np.clip(np.nan_to_num(frame[..., :3] / np.float32(white)), 0, 1)

    def estimate_motion(self, previous: Array, current: Array) -> "Motion | None":
        """By optical flow, or None if there is a cut."""
        from relume.frame import flow  # OpenCV is slow to import, and stills do without it

        return flow.estimate(previous, current)

    def reproject(self, history: Array, motion: Array) -> Array:
        """A Catmull-Rom filter reduced to five bilinear taps, which clamp to the edge."""
        height, width = history.shape[:2]
        y, x = np.indices((height, width))
        left, middle_x, right = _taps(x + motion[..., 0], width)
        top, middle_y, bottom = _taps(y + motion[..., 1], height)
        taps = [
            (middle_x, top),
            (left, middle_y),
            (middle_x, middle_y),
            (middle_x, bottom),
            (right, middle_y),
        ]
        total = np.sum(
            [wx * wy * _bilinear(history, tx, ty) for (tx, wx), (ty, wy) in taps], axis=0
        )
        return (total / sum(wx * wy for (_, wx), (_, wy) in taps)).astype(np.float32)

    def head(self, inputs: FrameInputs) -> Array:
        return self.engine.run(make_lanes(inputs, field_size(self.engine.layout, inputs.size)))

    def blend_history(self, inputs: FrameInputs, head: Array, blend_scale: float) -> Array:
        """The neural picture, which is also the next frame's history."""
        head = head[: inputs.size.height, : inputs.size.width]
        fresh = np.clip(inputs.colour + head[..., :3] / 4, 0, 1)
        if inputs.history is None:
            return fresh
        weight = np.clip(blend_scale * (0.5 + 0.5 * np.tanh(head[..., 3:] / 2)), 0, 1)
        if inputs.confidence is not None:
            weight *= inputs.confidence[..., None]
        return fresh + weight * (inputs.history - fresh)

    def apply_edit(
        self, frame: Array, inputs: FrameInputs, neural: Array, intensity: float
    ) -> Array:
        """`frame` with the edit added, so that alpha and values outside 0..1 survive."""
        weight = intensity if inputs.mask is None else intensity * inputs.mask[..., :1]
        edited = np.clip(inputs.colour + weight * (neural - inputs.colour), 0, 1)
        result = frame.copy()
        if frame.dtype == np.float32:
            result[..., :3] += edited - inputs.colour
        else:
            result[..., :3] = edited * np.iinfo(frame.dtype).max + 0.5
        return result
