"""HUDs to lay over a pair, which must come through unchanged."""

import io

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from relume.arrays import Array
from relume.training.scenes.textures import colour

_SUPERSAMPLING = 2
_Box = tuple[int, int, int, int]  # x, y, width, height


class _Painter:
    def __init__(
        self, rng: Generator, image: Image.Image, fonts: list[bytes], sprites: list[bytes]
    ) -> None:
        self._rng, self._image, self._fonts, self._sprites = rng, image, fonts, sprites
        self._pen = ImageDraw.Draw(image)

    def _ink(self, alpha: float = 255, *, dark: bool = False) -> tuple[int, ...]:
        saturation, value = (0, self._rng.choice([0.1, 1])), (0, 0.3) if dark else (0.8, 1)
        return (*map(int, colour(self._rng, saturation=saturation, value=value) * 255), int(alpha))

    def panel(self, box: _Box, line: int) -> None:
        rng, (x, y, width, height) = self._rng, box
        radius = int(rng.uniform(0, 10))
        fill = self._ink(rng.uniform(110, 255), dark=rng.random() < 0.8)
        outline = self._ink() if rng.random() < 0.5 else None
        self._pen.rounded_rectangle((x, y, x + width, y + height), radius, fill, outline, line)

    def text(self, box: _Box, _line: int) -> None:
        rng = self._rng
        size = int(np.exp(rng.uniform(3, 4.8)))
        font = ImageFont.load_default(size)
        if self._fonts:
            font = ImageFont.truetype(io.BytesIO(self._fonts[rng.integers(len(self._fonts))]), size)
        letters = list("0123456789:/ " if rng.random() < 0.5 else "etaoinshrdluETAOIN   ")
        lines = [
            "".join(rng.choice(letters, rng.integers(2, 4 + 500 // size)))
            for _ in range(rng.integers(1, 2 + 90 // size))
        ]
        self._pen.text(
            (box[0] + 10, box[1] + 6),
            "\n".join(lines),
            self._ink(),
            font,
            stroke_width=int(rng.choice([0, 0, 2, 4])),
            stroke_fill=self._ink(dark=True),
        )

    def bar(self, box: _Box, _line: int) -> None:
        x, y, width, height = box
        right = x + 4 + width * self._rng.random() * 0.9
        self._pen.rectangle((x + 4, y + 4, right, y + min(height - 4, 36)), self._ink())

    def icon(self, box: _Box, line: int) -> None:
        x, y, _, side = box
        fill = self._ink(200, dark=True)
        self._pen.ellipse((x, y, x + side + 20, y + side + 20), fill, self._ink(), line)
        if self._sprites:
            data = self._sprites[self._rng.integers(len(self._sprites))]
            sprite = Image.open(io.BytesIO(data)).convert("RGBA").resize((side, side))
            self._image.alpha_composite(sprite, (max(x + 10, 0), y + 10))

    def dial(self, box: _Box, line: int) -> None:
        x, y, _, side = box
        start, end = self._rng.uniform(0, 360, 2)
        self._pen.arc((x, y, x + side + 40, y + side + 40), start, end, self._ink(), line * 3)
        route = self._rng.random((5, 2)) * side + (x, y)
        self._pen.line(list(map(tuple, route.tolist())), self._ink(), line * 2, "curve")

    def crosshair(self, box: _Box, line: int) -> None:
        (x, y, _, _), arm, ink = box, self._rng.uniform(8, 30), self._ink()
        self._pen.line((x - arm, y, x + arm, y), ink, line)
        self._pen.line((x, y - arm, x, y + arm), ink, line)


_ELEMENTS = (
    (_Painter.panel, _Painter.text),
    (_Painter.panel, _Painter.bar),
    (_Painter.text,),
    (_Painter.text,),
    (_Painter.icon,),
    (_Painter.dial,),
    (_Painter.crosshair,),
)


def draw_hud(
    rng: Generator, size: tuple[int, int], fonts: list[bytes], sprites: list[bytes]
) -> Array:
    """[H, W, 4] uint8 with straight alpha. `size` is width and height."""
    image = Image.new("RGBA", (size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING))
    painter = _Painter(rng, image, fonts, sprites)
    for _ in range(rng.integers(1, 6)):
        x, y = int(rng.uniform(-0.05, 0.9) * image.width), int(rng.uniform(0, 0.95) * image.height)
        box = x, y, int(rng.uniform(80, 460)), int(rng.uniform(20, 200))
        line = int(rng.integers(1, 6))
        for draw in _ELEMENTS[rng.integers(len(_ELEMENTS))]:
            draw(painter, box, line)
    return np.asarray(image.resize(size, Image.Resampling.BOX))
