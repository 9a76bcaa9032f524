"""Text on its way from and to the terminal."""

import re

from relume.errors import RelumeError
from relume.geometry import Size
from relume.limits import check_size


def parse_size(text: str) -> Size:
    found = re.fullmatch(r"([1-9]\d{0,8})[xX]([1-9]\d{0,8})", text)
    if not found:
        raise RelumeError(f"The size is {text!r}. Write it as WIDTHxHEIGHT, such as 1920x1080.")
    size = Size(int(found[1]), int(found[2]))
    check_size("The size", *size)
    return size


def printable(text: str) -> str:
    """Control characters from a file or its name are shown, and never reach the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
