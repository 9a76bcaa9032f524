"""Reading the files that guide a render."""

from pathlib import Path
from typing import Any

from relume.arrays import Array
from relume.jobs.names import Source
from relume.jobs.settings import Settings
from relume.media import images
from relume.media.patterns import Pattern
from relume.media.picture import Request


def path_for(source: Source, number: int | None) -> Path:
    if not isinstance(source, Pattern):
        return source
    assert number is not None
    return source[number]


def _shares(path: Path) -> Array:
    """Upright, and with the numbers that the file holds: they are no colours to be converted."""
    pixels = images.read(Request(path)).pixels
    return pixels.clip(0, 1) if pixels.dtype.kind == "f" else pixels


class GuideFiles:
    """Gives the `mask` and `ui` of `Renderer.render`. A file for all frames is read once."""

    def __init__(self, settings: Settings) -> None:
        given = {"mask": settings.mask, "ui": settings.ui}
        self._fixed = {k: _shares(v) for k, v in given.items() if isinstance(v, Path)}
        self._numbered = {k: v for k, v in given.items() if isinstance(v, Pattern)}

    def of_frame(self, number: int | None) -> dict[str, Any]:
        own = {name: _shares(path_for(source, number)) for name, source in self._numbered.items()}
        return self._fixed | own
