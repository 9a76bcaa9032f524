"""The sizes of the padded field and of each level's grid."""

from typing import NamedTuple

from relume.network.layout import Layout

WINDOW = 8
SHIFTS = ((0, 0), (4, 4), (4, 0), (0, 4))  # (dx, dy) of each phase


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _nvidia_field(frame: Size) -> Size:
    # Below 33 pixels the original takes a cropping path that nobody has reproduced.
    sides = [max(side, 33) for side in frame]
    units = [
        min(64, 1 << (round_up(side, 4) // 4 - 1).bit_length()) * (2 if 1 <= side % 16 <= 8 else 1)
        for side in sides
    ]
    width, height = (max(320, round_up(s, unit)) for s, unit in zip(sides, units, strict=True))
    if width % (4 * units[0]) == 0 and height % (4 * units[1]) == 0:
        width += units[0]
    return Size(width, height)


def field_size(layout: Layout, frame: Size) -> Size:
    if layout.field == "nvidia":
        return _nvidia_field(frame)
    return Size(round_up(frame.width, layout.field), round_up(frame.height, layout.field))


def level_grids(layout: Layout, field: Size) -> tuple[Size, ...]:
    """Tokens across and down at each level, the global stage last."""
    grids = [Size(field.width // layout.patch, field.height // layout.patch)]
    for _ in layout.levels:
        grids.append(Size(*(round_up(side // 2, 4) for side in grids[-1])))
    return tuple(grids)
