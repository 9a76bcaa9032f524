"""The side file that gives each frame's jitter. docs/upscaling.md has the format."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from relume.config_files import read_text
from relume.errors import RelumeError
from relume.files import open_input

Jitter = tuple[float, float]
"""How far a frame's picture is shifted, in its own pixels: to the right, and down."""

NAME = "jitter.csv"
_FORMAT, _VERSION = "relume-jitter", "1"
_MOST_BYTES = 1 << 26
_COLUMNS = ("frame", "x", "y")
_EXAMPLE = "Write the line frame,x,y and under it one for each frame, such as 1,0.25,-0.125."
_FRAME = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]+)?")


def to_text(jitters: Mapping[int, Jitter]) -> str:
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
        if (stated := re.match(rf"\W*{_FORMAT}\W*(\w*)", line)) and stated[1] != _VERSION:
            raise RelumeError(
                f"Its version is {stated[1]!r:.20}, and this Relume reads {_VERSION}. "
                "Upgrade Relume."
            )
        if (content := line.partition("#")[0]).strip(' \t,;|"'):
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
        values.append(float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan)
        if not math.isfinite(values[-1]):
            raise RelumeError(f"has {text!r:.40} for {name}. Give pixels, such as -0.125.")
    return int(whole[1]), (values[0], values[1])


def from_text(text: str) -> dict[int, Jitter]:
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


def read(path: Path) -> dict[int, Jitter]:
    open_input(path).close()
    try:
        return from_text(read_text(path, _MOST_BYTES, "a table with a line for each frame"))
    except RelumeError as error:
        raise RelumeError(f"Cannot use the jitter file {path}. {error}") from error
