"""The per-pixel work around the network, on arrays or tensors. Each fast engine has a twin."""

from typing import TYPE_CHECKING

from relume.engines.base import Engine, FrameInputs
from relume.frame import guided
from relume.frame.checks import white_of
from relume.frame.either import Picture, converted, copied, library, type_name
from relume.frame.lanes import make_lanes
from relume.network.geometry import field_size

if TYPE_CHECKING:
    from relume.frame.flow import Motion


def catmull_rom(f: Picture) -> tuple[Picture, Picture, Picture, Picture]:
    alpha = -f / 2 + f**2 - f**3 / 2
    beta = 1 - 2.5 * f**2 + 1.5 * f**3
    delta = -(f**2) / 2 + f**3 / 2
    return alpha, beta, 1 - alpha - beta - delta, delta


def _taps(position: Picture, length: int) -> list[tuple[Picture, Picture]]:
    """The low, middle and high tap along one axis: where each lies, and its weight."""
    k = library(position).floor(position)
    alpha, beta, gamma, delta = catmull_rom(position - k)
    taps = (k - 1, alpha), (k + gamma / (beta + gamma), beta + gamma), (k + 2, delta)
    return [(at.clip(0, length - 1), weight[..., None]) for at, weight in taps]


def _bilinear(picture: Picture, x: Picture, y: Picture) -> Picture:
    height, width = picture.shape[:2]
    left, top = converted(x, "int64"), converted(y, "int64")
    right, bottom = (left + 1).clip(max=width - 1), (top + 1).clip(max=height - 1)
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = (
        picture[r, left] * (1 - across) + picture[r, right] * across for r in (top, bottom)
    )
    return upper * (1 - down) + lower * down


class Pixels:
    """One frame's steps, in order. Pictures are [H, W, 3] float32 unless called `frame`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def to_colour(self, frame: Picture) -> Picture:
        """What the network is shown: RGB clamped to 0..1, with NaN as 0."""
        colour = converted(frame[..., :3], "float32") / white_of(frame)
        return library(frame).nan_to_num(colour).clip(0, 1)

    def watch(self, colour: Picture) -> Picture:
        """What to keep of a frame, to compare with the next."""
        return colour

    def estimate_motion(self, previous: Picture, current: Picture) -> "Motion | None":
        """By optical flow, or None if there is a cut."""
        from relume.frame import flow  # OpenCV is slow to import, and stills do without it

        return flow.estimate(previous, current)

    def supplied_motion(
        self, previous: Picture, current: Picture, vectors: Picture
    ) -> "Motion | None":
        """The caller's own, or None if there is a cut."""
        from relume.frame import flow

        return flow.supplied(previous, current, vectors)

    def reproject(self, history: Picture, motion: Picture) -> Picture:
        """A Catmull-Rom filter reduced to five bilinear taps, which clamp to the edge."""
        height, width = history.shape[:2]
        x, y = (library(motion).arange(side, device=motion.device) for side in (width, height))
        left, middle_x, right = _taps(x + motion[..., 0], width)
        top, middle_y, bottom = _taps(y[:, None] + motion[..., 1], height)
        taps = [
            (middle_x, top),
            (left, middle_y),
            (middle_x, middle_y),
            (middle_x, bottom),
            (right, middle_y),
        ]
        total = sum(wx * wy * _bilinear(history, tx, ty) for (tx, wx), (ty, wy) in taps)
        return converted(total / sum(wx * wy for (_, wx), (_, wy) in taps), "float32")

    def head(self, inputs: FrameInputs) -> Picture:
        return self.engine.run(make_lanes(inputs, field_size(self.engine.layout, inputs.size)))

    def blend_history(self, inputs: FrameInputs, head: Picture, blend_scale: float) -> Picture:
        """The neural picture, which is also the next frame's history."""
        head = head[: inputs.size.height, : inputs.size.width]
        fresh = (inputs.colour + head[..., :3] / 4).clip(0, 1)
        if inputs.history is None:
            return fresh
        weight = (blend_scale * (0.5 + 0.5 * library(head).tanh(head[..., 3:] / 2))).clip(0, 1)
        if inputs.confidence is not None:
            weight *= inputs.confidence[..., None]
        return fresh + weight * (inputs.history - fresh)

    def enlarge_edit(
        self, edit: Picture, small: Picture, colour: Picture, repeats: bool
    ) -> Picture:
        """The edit that was made on `small`, at the size of `colour` and along its edges."""
        return guided.enlarged(edit, small, colour, repeats=repeats)

    def apply_edit(
        self, frame: Picture, inputs: FrameInputs, neural: Picture, intensity: float
    ) -> Picture:
        """`frame` with the edit added, so that alpha and values outside 0..1 survive."""
        weight = intensity if inputs.mask is None else intensity * inputs.mask[..., :1]
        edited = (inputs.colour + weight * (neural - inputs.colour)).clip(0, 1)
        result = copied(frame)
        if type_name(frame) == "float32":
            result[..., :3] += edited - inputs.colour
        else:
            result[..., :3] = edited * white_of(frame) + 0.5
        return result
