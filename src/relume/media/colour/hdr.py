"""A tone-mapped proxy of HDR colour for the network, and the way back for its edit.

This is the method of NVIDIA's RTX Remix: the edit becomes a gain on each linear channel, and fades
out in the brightest highlights, where the proxy holds no detail.
"""

import math
import numbers
from collections.abc import Callable, Iterable

import numpy as np

from relume.arrays import LUMA, Array
from relume.errors import RelumeError
from relume.media import colour
from relume.media.pixels import by_bands

View = Callable[[Array], Array]
"""From exposed linear BT.709 to display-referred RGB, both float32 [H, W, 3]."""

_MOST_STOPS = 40
_GAMMA = 2.2
_BRIGHTEST = 65504.0  # keeps the squares of the curve finite
_MIDDLE_GREY = 0.18
_METERED_SIDE = 256


def check_exposure(stops: object) -> None:
    if stops is not None and not (
        isinstance(stops, numbers.Real) and abs(float(stops)) <= _MOST_STOPS
    ):
        raise RelumeError(
            f"exposure is {stops!r}. Give a number of stops from -{_MOST_STOPS} to {_MOST_STOPS}."
        )


def _filmic(x: Array) -> Array:
    """Narkowicz's fit of the ACES curve."""
    return np.minimum(x * (2.51 * x + 0.03) / (x * (2.43 * x + 0.59) + 0.14), 1) ** (1 / _GAMMA)


def _step(low: float, high: float, value: Array) -> Array:
    z = np.clip((value - low) / (high - low), 0, 1)
    return z * z * (3 - 2 * z)


def _brightest(rgb: Array) -> Array:
    return np.maximum(np.maximum(rgb[..., :1], rgb[..., 1:2]), rgb[..., 2:])


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.float32(0))


class Proxy:
    """For signals [H, W, 3] in float32, of one transfer function, primaries and exposure.

    PQ and HLG say how bright they are, so they need no `stops`. Scene-linear colour does not:
    see `metered`.
    """

    def __init__(
        self,
        transfer: colour.Transfer = colour.LINEAR,
        primaries: colour.Primaries = colour.BT709,
        *,
        stops: float = 0.0,
        view: View | None = None,
    ) -> None:
        self._transfer, self._view, self.stops = transfer, view or _filmic, stops
        self._into = colour.conversion(primaries, colour.BT709) * np.float32(2.0**stops)
        self._back = colour.conversion(colour.BT709, primaries) / np.float32(2.0**stops)

    def _exposed(self, linear: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.clip(_finite(_finite(linear) @ self._into), 0, _BRIGHTEST)

    def _show(self, signal: Array) -> Array:
        return np.clip(_finite(self._view(self._exposed(self._transfer.decode(signal)))), 0, 1)

    def _restore(self, signal: Array, shown: Array, rendered: Array) -> Array:
        linear = self._transfer.decode(signal)
        x, toned = self._exposed(linear), shown**_GAMMA
        peak = _brightest(x)
        # The filmic curve stays under this bound. Another view may clip a lit channel to black.
        slope = np.minimum(x / np.maximum(toned, 1e-6), 8 * np.maximum(peak, 1))
        kept = _step(1, 8, peak) * _step(0.75, 0.99, _brightest(shown))
        edit = ((np.clip(rendered, 0, 1) ** _GAMMA - toned) * slope * (1 - kept)) @ self._back
        # Only differences are added, so where the network changed nothing, no bit changes.
        if self._transfer is not colour.LINEAR:
            edit = self._transfer.encode(linear + edit) - self._transfer.encode(linear)
        return np.where(edit == 0, signal, signal + edit)

    def show(self, signal: Array) -> Array:
        """What the network sees: display-referred RGB in 0..1."""
        return by_bands(self._show, signal)

    def restore(self, signal: Array, shown: Array, rendered: Array) -> Array:
        """`signal` with the edit that took `shown` to `rendered`. It is not clipped."""
        return by_bands(self._restore, signal, shown, rendered)


def thinned(frame: Array) -> Array:
    """Enough of its pixels to meter by."""
    rows, columns = (math.ceil(side / _METERED_SIDE) for side in frame.shape[:2])
    return frame[::rows, ::columns]


def metered(frames: Iterable[Array], primaries: colour.Primaries) -> float:
    """The stops, in tenths, that bring these linear frames' typical luminance to middle grey.

    Meter a sequence once and keep the answer: an exposure that followed each frame would pump.
    """
    weights, logs = colour.conversion(primaries, colour.BT709) @ LUMA, []
    for frame in frames:
        with np.errstate(over="ignore", invalid="ignore"):
            luminance = _finite(_finite(frame[..., :3]) @ weights)
        logs.append(np.log2(luminance[luminance > 0]))
    lit = np.sort(np.concatenate(logs))
    if not lit.size:
        return 0.0
    trim = lit.size // 5  # deep shadows and lamps say little about the rest
    stops = math.log2(_MIDDLE_GREY) - float(lit[trim : lit.size - trim].mean())
    return round(min(max(stops, -_MOST_STOPS), _MOST_STOPS), 1) + 0.0
