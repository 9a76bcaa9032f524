"""The little of Matroska (RFC 9559) that PyAV gives no way to read or set."""

import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av

_SEGMENT, _TRACKS, _TRACK, _NAME, _VOID = 0x18538067, 0x1654AE6B, 0xAE, 0x536E, 0xEC
_VIDEO, _COLOUR, _SITING_X, _SITING_Y = 0xE0, 0x55B0, 0x55B7, 0x55B8
_CROP = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right, bottom
_DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT, _ASPECT_RATIO = 0x54B0, 0x54BA, 0x54B2, 3
_LOCATIONS = {(1, 2): "left", (2, 2): "center", (1, 1): "topleft", (2, 1): "top"}
_HEADER_BYTES = 1 << 24

ROOM = "#" * 32
"""A track's title that ends in this has room for `set_display_aspect`."""


def _elements(data: bytes, start: int, end: int) -> Iterator[tuple[int, int, int | None]]:
    """Each element's ID, the start of its body, and its end, or None if that is left open."""
    while start + 2 <= min(end, len(data)):
        size_at = start + 9 - data[start].bit_length()
        if size_at >= len(data):
            return
        length = 9 - data[size_at].bit_length()
        body, unknown = size_at + length, (1 << 7 * length) - 1
        size = int.from_bytes(data[size_at:body]) & unknown
        yield int.from_bytes(data[start:size_at]), body, None if size == unknown else body + size
        start = body + size


def _find(data: bytes, *path: int) -> list[tuple[int, int]]:
    """Where the bodies lie of the elements at the end of a path of IDs."""
    found = [(0, len(data))]
    for wanted in path:
        inside = (element for span in found for element in _elements(data, *span))
        found = [(body, end or len(data)) for name, body, end in inside if name == wanted]
    return found


def _element(name: int, body: bytes, length: int = 4) -> bytes:
    size = (len(body) | 1 << 7 * length).to_bytes(length)
    return name.to_bytes((name.bit_length() + 7) // 8) + size + body


def declared_size(head: bytes) -> int | None:
    """Of a file that starts with these bytes. A live recording declares none."""
    return next((end for name, _, end in _elements(head, 0, len(head)) if name == _SEGMENT), None)


def siting_and_crop(stream: av.VideoStream) -> tuple[str | None, tuple[int, ...]]:
    """Any stream's chroma location and margins, read from the header that FFmpeg would give it."""
    buffer = io.BytesIO()
    try:
        with av.open(buffer, "w", "matroska", container_options={"allow_raw_vfw": "1"}) as file:
            av.BitStreamFilterContext("null", stream, file.add_mux_stream("ffv1"))
            file.start_encoding()
    except av.FFmpegError:
        return None, (0, 0, 0, 0)
    data = buffer.getvalue()

    def number(*path: int) -> int:
        spans = _find(data, _SEGMENT, _TRACKS, _TRACK, _VIDEO, *path)
        return int.from_bytes(data[slice(*spans[0])]) if spans else 0

    siting = number(_COLOUR, _SITING_X), number(_COLOUR, _SITING_Y)
    return _LOCATIONS.get(siting), tuple(number(side) for side in _CROP)


def set_display_aspect(path: Path, aspect: Fraction) -> None:
    """In place, for the track whose title ends in `ROOM`. The file must have no checksums."""
    with path.open("rb+") as file:
        data = file.read(_HEADER_BYTES)
        for start, end in _find(data, _SEGMENT, _TRACKS, _TRACK):
            track = data[start:end]
            if any(track[a:b].endswith(ROOM.encode()) for a, b in _find(track, _NAME)):
                track = _with_aspect(track, aspect)
                file.seek(start)
                file.write(track + _element(_VOID, bytes(end - start - len(track) - 2), 1))


def _with_aspect(parent: bytes, aspect: Fraction) -> bytes:
    kept, start = b"", 0
    for name, body, end in _elements(parent, 0, len(parent)):
        if name == _NAME:
            title = parent[body:end].removesuffix(ROOM.encode())
            kept += _element(_NAME, title) if title else b""
        elif name == _VIDEO:
            video = _with_aspect(parent[body:end], aspect)
            video += _element(_DISPLAY_WIDTH, aspect.numerator.to_bytes(4), 1)
            video += _element(_DISPLAY_HEIGHT, aspect.denominator.to_bytes(4), 1)
            kept += _element(_VIDEO, video + _element(_DISPLAY_UNIT, bytes([_ASPECT_RATIO]), 1))
        elif name not in (_DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT):
            kept += parent[start:end]
        start = end or len(parent)
    return kept
