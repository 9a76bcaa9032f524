"""Reading walls, floors and sprites from Freedoom's WAD file."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError

SOURCE = {
    "name": "Freedoom",
    "licence": "BSD-3-Clause",
    "creators": ["the contributors to the Freedoom project"],
}
_SECTIONS = {"P": "wall", "F": "floor", "S": "sprite"}  # lumps between P_START and P_END, ...
_FLAT = 64  # the side of a floor
_END_OF_COLUMN = 255
_LARGEST_PATCH = 1024
_SPRITE_STRIDE = 8  # neighbours are frames of one animation


def _lumps(data: bytes) -> list[tuple[str, bytes]]:
    count, start = struct.unpack_from("<II", data, 4)
    entries = struct.iter_unpack("<II8s", data[start : start + 16 * count])
    return [(name.rstrip(b"\0").decode(), data[at : at + size]) for at, size, name in entries]


def _patch(lump: bytes, palette: Array) -> Array:
    """RGBA from columns of runs ("posts"), each a row, a length and padded palette indices."""
    width, height = struct.unpack_from("<HH", lump)
    if max(width, height) > _LARGEST_PATCH:
        raise ValueError(f"a picture of {width}x{height}")
    rgba = np.zeros((height, width, 4), np.uint8)
    for x, at in enumerate(struct.unpack_from(f"<{width}I", lump, 8)):
        while lump[at] != _END_OF_COLUMN:
            top, length = lump[at : at + 2]
            run = rgba[top : top + length, x]
            run[:, :3], run[:, 3] = palette[list(lump[at + 3 : at + 3 + len(run)])], 255
            at += length + 4
    return rgba


def _images(lumps: list[tuple[str, bytes]]) -> Iterator[tuple[str, Array]]:
    palette, kind = np.frombuffer(dict(lumps)["PLAYPAL"], np.uint8, 768).reshape(256, 3), None
    for number, (name, lump) in enumerate(lumps):
        section, _, mark = name.partition("_")
        if section in _SECTIONS and mark in ("START", "END"):
            kind = _SECTIONS[section] if mark == "START" else None
        if not lump or name.startswith(("SKY", "RSKY")):
            continue
        if kind == "floor":
            yield kind, palette[np.frombuffer(lump, np.uint8, _FLAT**2).reshape(_FLAT, _FLAT)]
        elif kind == "wall":
            rgba = _patch(lump, palette)
            if min(rgba.shape[:2]) >= 56 and rgba[..., 3].all():
                yield kind, rgba[..., :3]
        elif kind == "sprite" and number % _SPRITE_STRIDE == 0:
            rgba = _patch(lump, palette)
            if min(rgba.shape[:2]) >= 20:
                yield kind, rgba


def images(path: Path) -> list[tuple[str, Array]]:
    """Each "wall" and "floor" as RGB, and each "sprite" as RGBA."""
    try:
        lumps = _lumps(path.read_bytes())
        # Other games' files have the same format, and no licence for this use.
        if "FREEDOOM" not in dict(lumps):
            raise ValueError("it has no FREEDOOM lump")
        return list(_images(lumps))
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise RelumeError(
            f"{path} is not Freedoom's WAD file ({error}). Install Debian's freedoom, or pass "
            "freedoom2.wad from freedoom.github.io as --freedoom."
        ) from error
