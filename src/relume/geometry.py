"""Sizes in pixels."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def scaled(self, factor: float) -> "Size":
        return Size(round(self.width * factor), round(self.height * factor))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
