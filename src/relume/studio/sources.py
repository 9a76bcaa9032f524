"""An uploaded file as frames, each as the network sees it, and the formats it can be saved in."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relume.arrays import Array, size_of
from relume.geometry import Size
from relume.media import display, formats, images
from relume.media.picture import to_type
from relume.studio import clips


class Target(NamedTuple):
    suffix: str
    codec: str | None = None


_PICTURE_TARGETS = formats.PNG, formats.JPEG, formats.WEBP, formats.AVIF, formats.TIFF, formats.EXR
_VIDEO_TARGETS = {
    "MP4": Target(".mp4"),
    "MOV": Target(".mov"),
    "MKV": Target(".mkv"),
    "WebM": Target(".webm"),
    "ProRes": Target(".mov", "prores"),
    "FFV1": Target(".mkv", "ffv1"),
}


@dataclass(frozen=True)
class Source:
    path: Path
    size: Size
    targets: dict[str, Target]  # by the name that is shown. The file's own kind comes first
    times: Array | None = None  # of a video's frames, in seconds

    @property
    def frames(self) -> int:
        return 1 if self.times is None else len(self.times)

    @property
    def seconds(self) -> float | None:
        return None if self.times is None else float(self.times[-1])

    def frame(self, index: int) -> Array:
        if self.times is None:
            return display.preview(self.path)
        return clips.frame_at(self.path, self.times[index])


def open_source(path: Path) -> tuple[Source, Array]:
    """And its first frame, which shows that it can be read."""
    if own := images.identify(path):
        first = display.preview(path)
        targets = {one.name: Target(one.suffixes[0]) for one in (own, *_PICTURE_TARGETS)}
        return Source(path, size_of(first), targets), first
    times, first = clips.frame_times(path), clips.frame_at(path, 0)
    same = Target(path.suffix.lower())
    targets = dict(sorted(_VIDEO_TARGETS.items(), key=lambda entry: entry[1] != same))
    return Source(path, size_of(first), targets, times), first


def as_rgba(frame: Array) -> Array:
    """[H, W, 4] uint8, for a browser."""
    rgba = np.full((*frame.shape[:2], 4), 255, np.uint8)
    rgba[..., : frame.shape[2]] = to_type(frame, np.uint8)
    return rgba
