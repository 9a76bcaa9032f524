"""An evaluation as a table and as a contact sheet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from relume.arrays import Array

METHODS = ("input", "filter", "model")
_SIDE, _MARGIN, _ROWS = 320, 18, 6
_COLUMNS = (*METHODS, "target")
_BASELINES = {"input": "The input", "filter": "Best filter"}


@dataclass(frozen=True)
class Score:
    key: str
    label: str
    values: dict[str, float]  # by method, where the measure means something for it


@dataclass(frozen=True)
class Case:
    """An image under each method, and the pair's other layers."""

    name: str
    images: dict[str, Array]

    def __getitem__(self, key: str) -> Array:
        return self.images[key]


def table(
    scores: Sequence[Score],
    model: str,
    *,
    baselines: Mapping[str, str] = _BASELINES,
    wanted: Mapping[str, str] | None = None,
) -> str:
    """In Markdown, padded to be read as plain text too. `wanted` is a last column, by score."""

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.{3 if abs(value) < 10 else 2}f}"

    rows, methods = [["", *baselines.values(), model]], (*baselines, "model")
    rows += [[score.label, *(cell(score.values.get(m)) for m in methods)] for score in scores]
    if wanted:
        for row, note in zip(rows, ["Wanted", *(wanted[s.key] for s in scores)], strict=True):
            row.append(note)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def contact_sheet(*groups: Sequence[Case], columns: Sequence[str] = _COLUMNS) -> Image.Image:
    """The middle of some of each group at full size, since shrinking hides grit and halos."""
    cases = [case for group in groups for case in group[:: len(group) // _ROWS or 1][:_ROWS]]
    sheet = Image.new("RGB", (len(columns) * _SIDE, len(cases) * (_SIDE + _MARGIN)), "#181818")
    for row, case in enumerate(cases):
        for column, key in enumerate(columns):
            if key not in case.images:
                continue
            top, left = (max(0, (side - _SIDE) // 2) for side in case[key].shape[:2])
            middle = case[key][top : top + _SIDE, left : left + _SIDE]
            x, y = column * _SIDE, row * (_SIDE + _MARGIN)
            sheet.paste(Image.fromarray(np.round(middle * 255).astype(np.uint8)), (x, y + _MARGIN))
            ImageDraw.Draw(sheet).text((x + 4, y + 3), f"{key}: {ascii(case.name)[1:-1][:40]}")
    return sheet
