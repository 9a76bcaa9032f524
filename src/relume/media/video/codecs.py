"""The video encoders and containers that Relume writes. Importing this does not load FFmpeg."""

from dataclasses import dataclass
from pathlib import Path

from relume.errors import RelumeError

DEFAULT_QUALITY, LOSSLESS = 80, 100


@dataclass(frozen=True)
class Codec:
    name: str
    encoder: str
    tag: str  # its name in a QuickTime or MP4 file
    # The presets are quick ones, since the encoder shares the cores with the network.
    options: dict[str, str]
    crf: tuple[int, int] | None = None  # at qualities 1 and 99
    lossless: dict[str, str] | None = None

    @property
    def reordering(self) -> int:
        """By how many frames decoding may run ahead of showing."""
        return 2 if self.name in ("h264", "hevc") else 0


CODECS = {
    codec.name: codec
    for codec in (
        Codec("h264", "libx264", "avc1", {"preset": "veryfast"}, (44, 9), {"qp": "0"}),
        Codec("hevc", "libx265", "hvc1", {"preset": "superfast"}, (46, 11), {"lossless": "1"}),
        Codec("av1", "libsvtav1", "av01", {"preset": "10"}, (63, 10), {"lossless": "1"}),
        Codec(
            "vp9",
            "libvpx-vp9",
            "vp09",
            {"b": "0", "deadline": "realtime", "cpu-used": "7", "row-mt": "1"},
            (63, 10),
            {"lossless": "1"},
        ),
        Codec("ffv1", "ffv1", "FFV1", {}, None, {}),
        Codec("prores", "prores_ks", "apch", {"vendor": "apl0"}),
    )
}


@dataclass(frozen=True)
class VideoContainer:
    format: str
    codecs: tuple[str, ...]  # in order of preference
    sound: str  # the encoder for sound that it cannot hold as it is
    subtitles: str  # and for text subtitles

    @property
    def is_matroska(self) -> bool:
        return self.format in ("matroska", "webm")


_MP4 = VideoContainer("mp4", ("h264", "hevc", "av1", "vp9"), "aac", "mov_text")
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": VideoContainer("mov", ("h264", "hevc", "prores"), "aac", "mov_text"),
    ".mkv": VideoContainer("matroska", tuple(CODECS), "flac", "ass"),
    ".webm": VideoContainer("webm", ("vp9", "av1"), "libopus", "webvtt"),
}


def _suffixes_for(codec: str | None) -> list[str]:
    return [suffix for suffix, container in CONTAINERS.items() if codec in container.codecs]


def default_suffix(source: Path, codec: str | None) -> str:
    """The source's own, if that container is written and can hold the codec."""
    if source.suffix.lower() in (_suffixes_for(codec) or CONTAINERS):
        return source.suffix
    return ".mov" if codec == "prores" else ".mkv"


def container_for(output: Path, codec: str | None) -> VideoContainer:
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
    return container
