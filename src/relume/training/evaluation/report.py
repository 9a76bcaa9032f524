"""An evaluation as a table and as a contact sheet."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from relume.training.evaluation.scores import METHODS, Case, Score

_SIDE, _MARGIN, _ROWS = 320, 18, 6
_COLUMNS = (*METHODS, "target")


def table(scores: Sequence[Score], model: str) -> str:
    """In Markdown, padded to be read as plain text too."""

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.{3 if abs(value) < 10 else 2}f}"

    rows = [["", "The input", "Best filter", model]]
    rows += [[score.label, *(cell(score.values.get(m)) for m in METHODS)] for score in scores]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def contact_sheet(pairs: Sequence[Case], frames: Sequence[Case]) -> Image.Image:
    """The middle of some pairs and frames at full size, since shrinking hides grit and halos."""
    cases = [
        case for group in (pairs, frames) for case in group[:: len(group) // _ROWS or 1][:_ROWS]
    ]
    sheet = Image.new("RGB", (len(_COLUMNS) * _SIDE, len(cases) * (_SIDE + _MARGIN)), "#181818")
    for row, case in enumerate(cases):
        for column, key in enumerate(key for key in _COLUMNS if key in case.pictures):
            top, left = (max(0, (side - _SIDE) // 2) for side in case[key].shape[:2])
            middle = case[key][top : top + _SIDE, left : left + _SIDE]
            x, y = column * _SIDE, row * (_SIDE + _MARGIN)
            sheet.paste(Image.fromarray(np.round(middle * 255).astype(np.uint8)), (x, y + _MARGIN))
            ImageDraw.Draw(sheet).text((x + 4, y + 3), f"{key}: {ascii(case.name)[1:-1][:40]}")
    return sheet
