"""Finding single frames in an uploaded video."""

import contextlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.jobs.video_frames import first_shown
from relume.media.video import source
from relume.media.video.reader import VideoReader
from relume.media.video.traits import nominal_rate

# A playlist or a script would have FFmpeg read other files on this machine.
_SELF_CONTAINED = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,ivf,dv,yuv4mpegpipe,h264,hevc"
)


def _check_self_contained(path: Path) -> None:
    options = {"format_whitelist": _SELF_CONTAINED, **source.NO_DECODERS}
    try:
        source.open_file(path, options).close()
    except av.FFmpegError as error:
        raise RelumeError(
            f"Cannot read {path}: it is damaged, or not a picture or video that the studio takes. "
            "Export it again, as PNG or MP4 for example."
        ) from error


def frame_times(path: Path) -> Array:
    """Seconds from the file's beginning, as `--start` counts them. Nothing is decoded."""
    _check_self_contained(path)
    file, stream = source.open_video(path)
    with file:
        source.check_length(path, file)
        try:
            stamps = [p.pts for p in file.demux(stream) if p.size and not p.is_discard]
        except av.FFmpegError as error:
            raise source.damaged(path, error.strerror or "a broken packet") from error
        if not stamps:
            raise source.damaged(path, "it has no frames")
        zero = (file.start_time or 0) / av.time_base
        if None not in stamps and file.format.name not in ("avi", "mpegts", "mpeg", "ogg"):
            return np.unique(np.array(stamps, float)) * float(stream.time_base or 0) - zero
    # These files' own times are missing or may restart, and the reader mends them.
    with contextlib.closing(VideoReader(path)) as reader:
        steps = np.arange(len(stamps)) / float(nominal_rate(reader.stream))
        return float(reader.footage.first_time) - zero + steps


def frame_at(path: Path, seconds: float) -> Array:
    start = Fraction(max(0, float(seconds))).limit_denominator(10**6)
    with contextlib.closing(VideoReader(path, start=start)) as reader:
        return first_shown(reader.footage)
