"""The video encoders and containers that Relume writes."""

from dataclasses import dataclass
from pathlib import Path

from relume.errors import RelumeError


@dataclass(frozen=True)
class Codec:
    encoder: str
    options: dict[str, str]


CODECS = {
    "h264": Codec("libx264", {"crf": "16", "preset": "fast"}),
    "hevc": Codec("libx265", {"crf": "18", "preset": "fast", "x265-params": "log-level=none"}),
    "vp9": Codec("libvpx-vp9", {"crf": "20", "b": "0", "cpu-used": "4", "row-mt": "1"}),
    "ffv1": Codec("ffv1", {}),
}


@dataclass(frozen=True)
class Container:
    format: str
    codecs: tuple[str, ...]  # the default first
    sound: str  # the encoder for sound that it cannot hold as it is


CONTAINERS = {
    ".mp4": Container("mp4", ("h264", "hevc", "vp9"), "aac"),
    ".m4v": Container("mp4", ("h264", "hevc", "vp9"), "aac"),
    ".mov": Container("mov", ("h264", "hevc"), "aac"),
    ".mkv": Container("matroska", ("h264", "hevc", "vp9", "ffv1"), "flac"),
    ".webm": Container("webm", ("vp9",), "libopus"),
}


def choose(output: Path, codec: str | None) -> tuple[Container, Codec]:
    container = CONTAINERS.get(output.suffix.lower())
    if container is None:
        raise RelumeError(
            f"The input is a video, which cannot be written as {output.name}. "
            f"End the output's name in one of {', '.join(CONTAINERS)}."
        )
    if codec is not None and codec not in container.codecs:
        raise RelumeError(
            f"Relume writes {output.suffix} with {', '.join(container.codecs)}, not {codec!r}. "
            f"Choose one of those, or write .mkv for any of {', '.join(CODECS)}."
        )
    return container, CODECS[codec or container.codecs[0]]
