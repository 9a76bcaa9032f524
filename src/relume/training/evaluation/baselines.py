"""What a model has to beat. Images are float32 in 0..1, and sizes are (height, width).

For the renderer, a fitted filter. For the upscaler, Lanczos and temporal accumulation (TAA).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from relume.arrays import Array

_UNSHARP_RADII = (1, 3, 10)
_LOBES = 3
_BLEND = 0.4  # the new frame's share: of those from 0.2 to 0.5, the best on the held-out clips
_AROUND = np.ones((3, 3), np.uint8)


def _terms(frame: Array, knots: int) -> Array:
    """[H, W, 3, terms]: a piecewise linear curve, and unsharp masks."""
    positions = np.arange(knots, dtype=np.float32)
    curve = np.maximum(1 - np.abs(frame[..., None] * (knots - 1) - positions), 0)
    masks = [frame - cv2.GaussianBlur(frame, (0, 0), radius) for radius in _UNSHARP_RADII]
    return np.concatenate([curve, np.stack(masks, -1)], -1)


@dataclass(frozen=True)
class Filter:
    """A tone curve plus unsharp masks."""

    gains: Array  # [3, terms]

    def __call__(self, frame: Array) -> Array:
        terms = _terms(frame, self.gains.shape[1] - len(_UNSHARP_RADII))
        return np.clip(frame + np.einsum("yxct,ct->yxc", terms, self.gains), 0, 1)


def best_filter(pairs: Sequence[tuple[Array, Array]], knots: int = 17) -> Filter:
    """One filter per colour channel with the best mean PSNR on these very pairs."""
    count = knots + len(_UNSHARP_RADII)
    moments = np.zeros((len(pairs), 3, count + 1, count + 1))
    for moment, (frame, target) in zip(moments, pairs, strict=True):
        terms = np.concatenate([_terms(frame, knots), (target - frame)[..., None]], -1)
        for rows in np.array_split(terms, -(-len(terms) // 64)):  # in float64, a band at a time
            flat = rows.reshape(-1, 3, count + 1).transpose(1, 0, 2).astype(float)
            moment += flat.mT @ flat / frame[..., 0].size
    # The score is a mean of logarithms, which least squares reaches by reweighting the pairs.
    weights = np.ones(len(pairs))
    for _ in range(20):
        total = np.tensordot(weights, moments, 1)
        gains = (np.linalg.pinv(total[:, :-1, :-1]) @ total[:, :-1, -1:])[..., 0]
        mix = np.concatenate([gains, -np.ones((3, 1))], 1)
        weights = 1 / np.maximum(np.einsum("ci,pcij,cj->p", mix, moments, mix), 1e-10)
    return Filter(gains.astype(np.float32))


def _lanczos_weights(small: int, large: int, shift: float) -> Array:
    """[large, small]. Taps beyond an edge read the edge."""
    places = (np.arange(large)[:, None] + 0.5) * small / large + shift - 0.5
    taps = np.floor(places).astype(int) + np.arange(1 - _LOBES, _LOBES + 1)
    weights = np.sinc(taps - places) * np.sinc((taps - places) / _LOBES)
    matrix = np.zeros((large, small), np.float32)
    at = np.arange(large)[:, None], taps.clip(0, small - 1)
    np.add.at(matrix, at, weights / weights.sum(1, keepdims=True))
    return matrix


def lanczos(frame: Array, jitter: Array, size: tuple[int, int]) -> Array:
    """With the jitter taken out, so that the image lines up with the target."""
    down, across = map(_lanczos_weights, frame.shape[:2], size, jitter[::-1])
    return np.einsum("Yy,yxc,Xx->YXc", down, frame, across, optimize=True).clip(0, 1)


def _grid(size: tuple[int, ...]) -> Array:
    return np.dstack([*np.indices(size, np.float32)[::-1]])


def enlarged(layer: Array, jitter: Array, size: tuple[int, int]) -> Array:
    """Each output pixel takes the render pixel whose sample is nearest."""
    places = (_grid(size) + 0.5) * (layer.shape[0] / size[0]) + jitter
    x, y = np.moveaxis(places.astype(int), -1, 0)
    return layer[y.clip(0, layer.shape[0] - 1), x.clip(0, layer.shape[1] - 1)]


def reprojected(previous: Array, motion: Array, jitter: Array) -> tuple[Array, Array]:
    """An earlier output where `motion` has taken it, and which pixels came from inside it."""
    height, width = size = previous.shape[0], previous.shape[1]
    places = _grid(size) + enlarged(motion, jitter, size) * (height / len(motion))
    inside = ((places >= -0.5) & (places <= np.array([width, height]) - 0.5)).all(-1)
    x, y = cv2.split(places)
    return cv2.remap(previous, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), inside


def _of_nearest(motion: Array, depth: Array) -> Array:
    """The motion of the nearest of each 3x3 pixels, so that edges move with their objects."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(depth, 1, "edge"), (3, 3))
    down, across = np.divmod(around.reshape(*depth.shape, 9).argmin(-1), 3)
    y, x = np.indices(depth.shape)
    return np.pad(motion, ((1, 1), (1, 1), (0, 0)), "edge")[y + down, x + across]


def accumulate(colour: Array, fresh: Array, motion: Array, depth: Array, jitter: Array) -> Array:
    """Temporal accumulation of a clip, whose frames `fresh` holds as enlarged by `lanczos`."""
    outputs, size = [fresh[0]], fresh.shape[1:3]
    for n in range(1, len(colour)):
        history, inside = reprojected(outputs[-1], _of_nearest(motion[n], depth[n]), jitter[n])
        bounds = cv2.erode(colour[n], _AROUND), cv2.dilate(colour[n], _AROUND)
        history = history.clip(*(enlarged(bound, jitter[n], size) for bound in bounds))
        share = np.where(inside, np.float32(max(_BLEND, 1 / (n + 1))), 1)[..., None]
        outputs.append(history + share * (fresh[n] - history))
    return np.array(outputs)
