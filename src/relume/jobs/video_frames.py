"""One frame's way from a video's samples to the network, and back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import av
import numpy as np

from relume.arrays import Array
from relume.media import colour, hdr
from relume.media.video.decoder import Frame
from relume.media.video.planes import Planes
from relume.media.video.traits import Traits

Compare = Callable[[Array, Array], Array]
MakeProxy = Callable[[colour.Transfer, colour.Primaries], hdr.Proxy]
_log = logging.getLogger("relume")


@dataclass
class Work:
    stored: av.VideoFrame
    signal: Array  # its RGB, upright
    shown: Array  # what the network sees of that
    follows: bool
    rendered: Array | None = None


def _with_alpha(rgb: Array, like: Array) -> Array:
    return np.dstack([rgb, like[..., 3:]]) if like.shape[2] == 4 else rgb


class Frames:
    """`unpack` and `pack` share no state, so each may have a thread of its own."""

    def __init__(
        self, source: Traits, output: Traits, proxy: MakeProxy, compare: Compare | None
    ) -> None:
        self._planes, self._turn, self._compare = Planes(source, output), source.turn, compare
        self._proxy = None
        if transfer := colour.HDR_TRANSFERS_BY_CODE.get(source.transfer):
            primaries = colour.PRIMARIES_BY_CODE.get(source.primaries, colour.BT2020)
            self._proxy = proxy(transfer, primaries)
            _log.info(
                "The video is %s HDR. The network sees an SDR proxy, with white at %.0f nits.",
                transfer.name,
                colour.WHITE_NITS / 2**self._proxy.stops,
            )

    def unpack(self, frame: Frame) -> Work:
        stored = self._planes.stored(frame.picture)
        shown = signal = np.ascontiguousarray(self._turn.upright(self._planes.to_rgb(stored)))
        if self._proxy:
            shown = _with_alpha(self._proxy.show(signal[..., :3]), signal)
        return Work(stored, signal, shown, frame.follows)

    def pack(self, work: Work) -> av.VideoFrame:
        before, after, turn = work.signal, work.rendered, self._turn.stored
        assert after is not None
        if self._proxy:
            after = self._proxy.restore(before[..., :3], work.shown[..., :3], after[..., :3])
            after = _with_alpha(after, before)
        if self._compare:
            return self._planes.new_frame(turn(self._compare(before, after)), work.stored)
        return self._planes.edit(work.stored, turn(before), turn(after))
