"""Opening a local video file, and refusing what can be told from its header."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from relume.errors import RelumeError
from relume.limits import check_size
from relume.media.video import matroska, tags

# FFmpeg also opens pictures and text files as if they were video.
_NOT_VIDEO = {"image2", "gif", "apng", "tty", "ico", "bin", "xbin", "adf", "idf", "webp_anim"}
_PICTURE_BRANDS = {"avif", "heic", "heix", "mif1"}
_LOCAL = {"protocol_whitelist": "file"}
NO_DECODERS = {"codec_whitelist": "none"}
# Python 3.11 has only PyAV 18, which must be told to read tags as later versions always do.
_TAGS: dict[str, Any] = (
    {"metadata_errors": "surrogateescape"} if av.__version__.startswith("18.") else {}
)
_PLAYLIST_BYTES = 1 << 24
_ENTRY = re.compile(rb'^[ \t]*([^#\s][^\r\n]*)|^#EXT-X-(?!KEY).*\bURI="([^"]*)"', re.MULTILINE)


def file_url(path: Path) -> str:
    """So that FFmpeg never reads a name such as `concat:a` as a protocol."""
    return f"file:{path.absolute()}"


def open_file(path: Path, options: dict[str, str]) -> InputContainer:
    """`av.open` for a local file, whose tags may be in any encoding."""
    file = av.open(file_url(path), "r", options=_LOCAL | options, **_TAGS)
    for metadata in (file.metadata, *(stream.metadata for stream in file.streams)):
        tags.replace_invalid(metadata)
    return file


def damaged(path: Path, cause: str) -> RelumeError:
    return RelumeError(
        f"Cannot read {path}: the video is damaged or cut short ({cause}). Copy it again, "
        "or render the part that is whole with --start and --end."
    )


def _unreadable(path: Path) -> RelumeError:
    return RelumeError(
        f"Cannot read {path}: it is damaged, or not a picture or video that Relume knows. "
        "Export it again, as PNG or MP4 for example."
    )


def _check_playlist(path: Path, seen: set[str]) -> None:
    """FFmpeg skips a part that it may not or cannot open, and says nothing."""
    with path.open("rb") as file:
        if os.path.realpath(path) in seen or file.read(7) != b"#EXTM3U":
            return
        seen.add(os.path.realpath(path))
        text = file.read(_PLAYLIST_BYTES)
    for name in dict.fromkeys(
        os.fsdecode(line.rstrip() or uri) for line, uri in _ENTRY.findall(text)
    ):
        if not os.path.isfile(path.parent / name) or "://" in name:  # noqa: PTH113
            raise RelumeError(
                f"The playlist {path} names {name[:200]}, which is not a local file. "
                "Relume opens no connections: save the video first, and give that file."
            )
        _check_playlist(path.parent / name, seen)
    if b"#EXTINF" in text and b"#EXT-X-ENDLIST" not in text:  # FFmpeg would wait for more
        raise RelumeError(
            f"The playlist {path} is of a recording that has not ended. "
            "If it is whole, add the line #EXT-X-ENDLIST to it."
        )


def _open(path: Path, options: dict[str, str]) -> tuple[InputContainer, av.VideoStream]:
    try:
        file = open_file(path, options)
    except av.FFmpegError as error:
        raise _unreadable(path) from error
    with contextlib.ExitStack() as failure:
        failure.enter_context(file)
        kind, brand = file.format.name, file.metadata.get("major_brand")
        moving = [s for s in file.streams.video if Disposition.attached_pic not in s.disposition]
        if kind in _NOT_VIDEO or kind.endswith("_pipe") or brand in _PICTURE_BRANDS:
            raise _unreadable(path)
        if file.streams.audio and not moving and kind in ("wav", "flac", "ogg", "aiff"):
            raise RelumeError(f"{path} has sound but no picture. Give a video.")
        if not moving or moving[0].codec_context is None:
            raise _unreadable(path)
        for stream in moving:
            if stream.codec_context:
                check_size(str(path), stream.codec_context.width, stream.codec_context.height)
        failure.pop_all()
    return file, moving[0]


def open_video(path: Path) -> tuple[InputContainer, av.VideoStream]:
    """The file and its first moving picture. The caller closes the file."""
    try:
        _check_playlist(path, set())
    except OSError as error:
        raise RelumeError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # Opening a file decodes a frame of it, so first learn the size without decoders.
    _open(path, NO_DECODERS)[0].close()
    return _open(path, {})


def check_length(path: Path, file: InputContainer) -> None:
    """FFmpeg ends a truncated file without an error, so compare with what its header says."""
    declared, size = 0, path.stat().st_size
    if "mp4" in file.format.name:
        tracks = (stream.index_entries for stream in file.streams if len(stream.index_entries))
        declared = max((entries[-1].pos + entries[-1].size for entries in tracks), default=0)
    elif "matroska" in file.format.name:
        with path.open("rb") as raw:
            declared = matroska.declared_size(raw.read(1024)) or 0
    if declared > size:
        raise damaged(path, f"it has {size:,} of its {declared:,} bytes")
