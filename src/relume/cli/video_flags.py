"""The flags of `relume render` and `relume upscale` that concern video."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

_Quiet = Parameter(show_default=False)


@Parameter(name="*", group="Video")
@dataclass(frozen=True, kw_only=True)
class VideoFlags:
    """
    Args:
        codec: h264, hevc, av1, vp9, prores or ffv1. By default the best fit for the container.
        start: Skip what comes before this time: seconds, or [HOURS:]MINUTES:SECONDS. For a
            sequence, the number of the first frame.
        end: Stop at this time. For a sequence, the number of the last frame.
        deinterlace: Make a whole frame of each field of an interlaced video.
    """

    codec: Annotated[str | None, _Quiet] = None
    start: Annotated[str | None, _Quiet] = None
    end: Annotated[str | None, _Quiet] = None
    deinterlace: Annotated[bool, _Quiet] = False
