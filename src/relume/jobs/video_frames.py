"""One frame's way from a video's samples to the network, and back."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

from relume.arrays import Array
from relume.jobs.segments.job import Mark
from relume.jobs.settings import Settings
from relume.media import colour, compare
from relume.media.video.decoder import Frame
from relume.media.video.footage import Footage
from relume.media.video.planes import Planes
from relume.media.video.traits import Traits

_log = logging.getLogger("relume")


@dataclass
class Work:
    mark: Mark
    stored: av.VideoFrame
    signal: Array  # its RGB, upright
    shown: Array  # what the network sees of that
    follows: bool
    sent: Any = None  # `shown`, on the renderer's device
    fetch: Callable[[], Array] | None = None  # waits for the rendered frame
    larger: Array | None = None  # the upscaled signal


def _with_alpha(rgb: Array, like: Array) -> Array:
    return np.dstack([rgb, like[..., 3:]]) if like.shape[2] == 4 else rgb


class Frames:
    """`unpack` and `pack` share no state, so each may have a thread of its own."""

    def __init__(self, source: Traits, output: Traits, settings: Settings) -> None:
        self._planes, self._turn = Planes(source, output), source.turn
        self._compare = settings.compare
        self._proxy = None
        if settings.renders and (transfer := colour.HDR_TRANSFERS_BY_CODE.get(source.transfer)):
            primaries = colour.PRIMARIES_BY_CODE.get(source.primaries, colour.BT2020)
            self._proxy = settings.viewing.proxy(transfer, primaries)
            _log.info(
                "The video is %s HDR. The network sees an SDR proxy, with white at %.0f nits.",
                transfer.name,
                colour.WHITE_NITS / 2**self._proxy.stops,
            )

    def unpack(self, mark: Mark, frame: Frame) -> Work:
        """`frame` is in the output's format."""
        stored = frame.picture
        shown = signal = np.ascontiguousarray(self._turn.upright(self._planes.to_rgb(stored)))
        if self._proxy:
            shown = _with_alpha(self._proxy.show(signal[..., :3]), signal)
        return Work(mark, stored, signal, shown, frame.follows)

    def rendered(self, work: Work) -> Array:
        """The signal, with the renderer's edit if there is one."""
        before, after = work.signal, work.fetch() if work.fetch else work.signal
        if self._proxy:
            after = self._proxy.restore(before[..., :3], work.shown[..., :3], after[..., :3])
            after = _with_alpha(after, before)
        return after

    def pack(self, work: Work) -> av.VideoFrame:
        before, turn = work.signal, self._turn.stored
        after = self.rendered(work) if work.larger is None else work.larger
        if self._compare:
            both = compare.compose(self._compare, before, after)
            return self._planes.new_frame(turn(both), work.stored)
        if work.larger is not None:
            return self._planes.enlarged(work.stored, turn(after))
        return self._planes.edit(work.stored, turn(before), turn(after))


def first_shown(footage: Footage) -> Array:
    """What the network would see of the first frame."""
    traits = footage.traits
    with contextlib.closing(footage.frames()) as frames:
        stored = Planes(traits, traits).stored(next(frames).picture)
    return Frames(traits, traits, Settings()).unpack(Mark(0), Frame(stored, False)).shown
