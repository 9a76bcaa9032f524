"""A numbered sequence's file names, and its side files of jitter, motion and depth.

Names are patterns such as shot/f%04d.exr or shot/f####.exr. docs/upscaling.md has the format of
the jitter's table. Motion and depth come from Middlebury's .flo, NumPy's .npy, EXR passes or
images.
"""

import csv
import math
import os
import re
import struct
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import open_input, read_text
from relume.media.image import ReadRequest, formats
from relume.media.image import io as image_io

_NUMBER = re.compile(r"%%|%(?:0(\d))?d|(#+)")

Jitter = tuple[float, float]
"""How far a frame's image is shifted, in its own pixels: to the right, and down."""

JITTER_FILE = "jitter.csv"
_FORMAT, _VERSION = "relume-jitter", "1"
_MOST_BYTES = 1 << 26
_COLUMNS = ("frame", "x", "y")
_EXAMPLE = "Write the line frame,x,y and under it one for each frame, such as 1,0.25,-0.125."
_FRAME = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]+)?")

_FLO, _NPY = b"PIEH", b"\x93NUM"
_UNKNOWN = 1e9  # .flo's mark for a vector that was not found


@dataclass(frozen=True)
class Pattern:
    """Only the file's own name holds the number, so a folder may be called anything."""

    folder: Path
    before: str
    mark: str  # as it was typed
    digits: int
    after: str

    @classmethod
    def parse(cls, path: Path) -> "Pattern | None":
        places = [match for match in _NUMBER.finditer(path.name) if match[0] != "%%"]
        if not places:
            return None
        last = max(places, key=lambda match: (not match[2], match.start()))  # "#1 %d" has one
        before, after = path.name[: last.start()], path.name[last.end() :]
        digits = len(last[2]) if last[2] else int(last[1] or 1)
        return cls(
            path.parent, before.replace("%%", "%"), last[0], digits, after.replace("%%", "%")
        )

    @classmethod
    def of_input(cls, path: Path) -> "Pattern | None":
        """A file that exists under the exact name wins over a pattern."""
        return None if os.path.lexists(path) else cls.parse(path)

    def __getitem__(self, number: int) -> Path:
        return self.folder / f"{self.before}{number:0{self.digits}d}{self.after}"

    def __str__(self) -> str:
        return str(self.folder / f"{self.before}{self.mark}{self.after}")

    def numbers(self) -> list[int]:
        """Of the files that exist, in order. Raises if there are none."""
        form = re.compile(rf"{re.escape(self.before)}(-?[0-9]{{1,18}}){re.escape(self.after)}")
        try:
            matches = [
                match for path in self.folder.iterdir() if (match := form.fullmatch(path.name))
            ]
        except OSError as error:
            raise RelumeError(f"Cannot read {self}: {error.strerror}. Check the path.") from error
        found = sorted(int(m[1]) for m in matches if self[int(m[1])].name == m[0])
        if not found:
            hint = f", although {min(m[0] for m in matches)} exists" if matches else ""
            raise RelumeError(
                f"No file is named like {self}{hint}. Check the path and the number of digits."
            )
        return found


def jitter_to_text(jitters: Mapping[int, Jitter]) -> str:
    rows = (f"{number},{float(x)!r},{float(y)!r}\n" for number, (x, y) in sorted(jitters.items()))
    return "".join([f"# {_FORMAT} {_VERSION}\n", ",".join(_COLUMNS), "\n", *rows])


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that hold something, by number and without their comments."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower()
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        stated = re.match(rf"\W*{_FORMAT}\W*(\w*)", line)
        if stated and stated[1] != _VERSION:
            raise RelumeError(
                f"Its version is {stated[1]!r:.20}, and this Relume reads {_VERSION}. "
                "Upgrade Relume."
            )
        content = line.partition("#")[0]
        if content.strip(' \t,;|"'):
            yield number, content


def _header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[str]]:
    """The separator and the columns' names. A title above them is passed over."""
    for number, line in lines:
        for separator in ";\t|, ":
            names = _cells(line, separator)
            if all(names.count(name) == 1 for name in _COLUMNS):
                return separator, names
        if re.fullmatch(r'[-+0-9e.,;|"\s]*', line):
            raise RelumeError(f"No line above line {number} names all the columns. {_EXAMPLE}")
    raise RelumeError(f"No line names all the columns. {_EXAMPLE}")


def _row(cells: list[str], names: list[str]) -> tuple[int, Jitter]:
    # A decimal comma between commas shows as cells that no name stands over.
    if any(cell and not name for cell, name in zip(cells, names + [""] * len(cells), strict=False)):
        raise RelumeError("has more values than there are columns. Write 0.25, not 0,25.")
    frame, *offsets = ((cells + [""] * len(names))[names.index(name)] for name in _COLUMNS)
    if not (whole := _FRAME.fullmatch(frame)):
        raise RelumeError(f"has the frame {frame!r:.40}. Give the number in the frame's name.")
    values = []
    for name, text in zip(_COLUMNS[1:], offsets, strict=True):
        values.append(float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else math.nan)
        if not math.isfinite(values[-1]):
            raise RelumeError(f"has {text!r:.40} for {name}. Give pixels, such as -0.125.")
    return int(whole[1]), (values[0], values[1])


def jitter_from_text(text: str) -> dict[int, Jitter]:
    """By frame number. The values are finite, but may be of any size."""
    lines, jitters = _lines(text), dict[int, Jitter]()
    separator, names = _header(lines)
    for number, line in lines:
        if (cells := _cells(line, separator)) == names:  # two files were joined
            continue
        try:
            frame, jitter = _row(cells, names)
        except RelumeError as error:
            raise RelumeError(f"Line {number} {error}") from None
        if jitters.setdefault(frame, jitter) != jitter:
            raise RelumeError(f"Line {number} gives frame {frame} a second jitter. Remove one.")
    if not jitters:
        raise RelumeError(f"It has no frames. {_EXAMPLE}")
    return jitters


def read_jitter(path: Path) -> dict[int, Jitter]:
    open_input(path).close()
    try:
        return jitter_from_text(read_text(path, _MOST_BYTES, "a table with a line for each frame"))
    except RelumeError as error:
        raise RelumeError(f"Cannot use the jitter file {path}. {error}") from error


def known_motion(vectors: Array) -> Array:
    return np.where(np.abs(vectors) < _UNKNOWN, vectors, np.float32(0))


def _flo(file: BinaryIO, request: ReadRequest) -> Array:
    width, height = struct.unpack("<4xii", file.read(12))
    request.admit(width, height)
    return np.frombuffer(file.read(8 * width * height), "<f4").reshape(height, width, 2)


def _npy(path: Path, name: str, channels: int) -> Array:
    values = np.load(path, mmap_mode="r", allow_pickle=False)  # mapped, to be measured first
    if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] != channels:
        shape = f"height, width, {channels}" if channels > 1 else "height, width"
        raise RelumeError(
            f"{path} has the shape {list(values.shape)}. Save {name} with the shape [{shape}]."
        )
    if values.dtype.kind not in "fiu":
        raise RelumeError(f"{path} holds {values.dtype}. Save {name} as float32.")
    ReadRequest(path).admit(*values.shape[1::-1])
    with np.errstate(over="ignore"):
        return np.array(np.atleast_3d(values), np.float32, order="C")


def _start(file: BinaryIO) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def read_motion(path: Path) -> Array:
    """[H, W, 2] float32, as `Renderer.render` takes it once it is `known`."""
    with open_input(path) as file, image_io.decoding(path):
        if (start := _start(file)) == _FLO:
            return _flo(file, ReadRequest(path))
        if start == _NPY:
            return _npy(path, "motion", 2)
        if start in formats.EXR.signatures:
            vectors: Array = formats.EXR.module.read_motion(file, ReadRequest(path))
            return vectors
    raise RelumeError(
        f"{path} holds no motion that Relume reads. Give a .flo or an .exr file, or NumPy's .npy."
    )


def read_depth(path: Path) -> Array:
    """[H, W] float32, in the file's own units."""
    with open_input(path) as file, image_io.decoding(path):
        if (start := _start(file)) == _NPY:
            return _npy(path, "depth", 1)[..., 0]
        if start in formats.EXR.signatures:
            depth: Array = formats.EXR.module.read_depth(file, ReadRequest(path))
            return depth
    pixels = image_io.read(ReadRequest(path)).pixels if image_io.identify(path) else None
    if pixels is None or not np.array_equal(pixels[..., 0], pixels[..., 2], equal_nan=True):
        raise RelumeError(
            f"{path} holds no depth that Relume reads. Give an .exr, an .npy or a grey picture."
        )
    return pixels[..., 0].astype(np.float32)
