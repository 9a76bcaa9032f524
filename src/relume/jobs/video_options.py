"""The settings of a video job. Importing this does not load FFmpeg."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

from relume.errors import RelumeError

_CLOCK = re.compile(r"(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d{1,9}\.?\d{0,20}|\.\d{1,20})", re.ASCII)


def _seconds(name: str, value: object) -> Fraction | None:
    if value is None:
        return None
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        hours, minutes, seconds = (Fraction(part or 0) for part in clock.groups())
        return hours * 3600 + minutes * 60 + seconds
    if isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= float(value) < 1e9:
        return Fraction(float(value)).limit_denominator(10**6)
    raise RelumeError(f"{name} is {value!r}. Give seconds, such as 83.5, or a time such as 1:23.5.")


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """The arguments of `render_file` that have these names."""

    codec: str | None = None
    quality: int | None = None
    start: float | str | None = None
    end: float | str | None = None
    deinterlace: bool = False

    def __post_init__(self) -> None:
        quality = self.quality
        if quality is not None and not (isinstance(quality, int) and 1 <= quality <= 100):
            raise RelumeError(f"quality is {quality!r}. Give a whole number from 1 to 100.")
        start, end = self.span
        if end is not None and end <= (start or 0):
            raise RelumeError(f"end is {self.end}. Give a time after the start, {self.start or 0}.")

    @property
    def span(self) -> tuple[Fraction | None, Fraction | None]:
        """The start and the end in seconds."""
        return _seconds("start", self.start), _seconds("end", self.end)
