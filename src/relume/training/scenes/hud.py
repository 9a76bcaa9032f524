"""Text, bars and icons drawn alike on both sides of a pair, so that they come through unchanged."""

import string

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from relume.arrays import Array
from relume.training.scenes.textures import colour

_LETTERS = list(string.ascii_letters + string.digits * 4 + " :/%.")


def overlay(rng: Generator, *pictures: Array) -> list[Array]:
    height, width = pictures[0].shape[:2]
    layer = Image.new("RGBA", (2 * width, 2 * height))
    pen = ImageDraw.Draw(layer)
    for _ in range(rng.integers(2, 7)):
        x, y = int(rng.integers(-40, 2 * width)), int(rng.integers(-20, 2 * height))
        size, kind = int(rng.integers(20, 90)), rng.random()
        rgb = (255, 255, 255) if rng.random() < 0.5 else (colour(rng, "bright") * 255).astype(int)
        ink, edge = (*map(int, rgb), 255), int(rng.integers(0, 5))
        if kind < 0.6:
            text, font = (
                "".join(rng.choice(_LETTERS, rng.integers(2, 12))),
                ImageFont.load_default(size),
            )
            if rng.random() < 0.3:
                pen.rectangle(pen.textbbox((x, y), text, font, stroke_width=8), (0, 0, 0, 170))
            bold = size // int(rng.integers(16, 80))
            pen.text((x, y), text, "black", font, stroke_width=bold + edge)
            pen.text((x, y), text, ink, font, stroke_width=bold)
        elif kind < 0.8:
            pen.rounded_rectangle((x, y, x + 4 * size, y + size // 2), 6, ink, "black", edge)
        else:
            pen.ellipse((x, y, x + size, y + size), ink if edge % 2 else None, ink, edge + 3)
    layer = layer.resize((width, height), Image.Resampling.BOX)
    covered = (Image.alpha_composite(Image.fromarray(p).convert("RGBA"), layer) for p in pictures)
    return [np.asarray(picture.convert("RGB")) for picture in covered]
