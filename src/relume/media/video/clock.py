"""Mending timestamps that are missing or run backwards."""

import logging
from collections import defaultdict
from fractions import Fraction
from typing import Any

import av

_JITTER = Fraction(1, 10)  # seconds
_log = logging.getLogger("relume")


class Splices:
    """Joined broadcast recordings restart their clock. This makes the parts follow one another.

    Every stream gets the same shift in the same part, so sound stays in step.
    """

    def __init__(self) -> None:
        self._shifts, self._end = [Fraction(0)], Fraction(0)
        self._parts: dict[int, int] = defaultdict(int)
        self._last: dict[int, Fraction] = {}

    def mend(self, packet: "av.Packet[Any]") -> bool:
        """Returns whether the packet begins a new part of its stream."""
        if packet.dts is None:
            return False
        index, tick = packet.stream.index, packet.time_base
        time = packet.dts * tick
        restarts = time < self._last.get(index, time) - _JITTER
        self._last[index] = time
        if packet.stream.type not in ("video", "audio"):  # too sparse to show every restart
            self._parts[index] = len(self._shifts) - 1
        elif restarts:
            self._parts[index] += 1
            if self._parts[index] == len(self._shifts):
                self._shifts.append(self._end - time)
                if len(self._shifts) == 2:
                    _log.warning("The video's clock restarts; its parts are played in turn.")
        shift = round(self._shifts[self._parts[index]] / tick)
        packet.dts += shift
        if packet.pts is not None:
            packet.pts += shift
        self._end = max(self._end, (packet.dts + (packet.duration or 0)) * tick)
        return restarts


class FrameClock:
    """Gives every frame a duration, and a later time than the frame before it."""

    def __init__(self, rate: Fraction, tick: Fraction) -> None:
        self._tick, self._usual = tick, max(1, round(1 / (rate * tick)))
        self._last: tuple[int, int] | None = None
        self._warned = False

    def stamp(self, frame: av.VideoFrame) -> None:
        time, last = frame.best_effort_timestamp, self._last
        if time is None:
            time = sum(last or ())
        elif last and time <= last[0]:
            if not self._warned:
                _log.warning("Some timestamps repeat or run backwards; such frames get new ones.")
            # The least step, where it will do, leaves the later frames at their own times.
            time, self._warned = last[0] + (1 if last[0] - time < self._usual else last[1]), True
        self._last = time, frame.duration if frame.duration > 0 else self._usual
        (frame.pts, frame.duration), frame.time_base = self._last, self._tick
