"""Text, bars and icons laid over a pair, which must come through unchanged."""

import string

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from relume.arrays import Array
from relume.training.scenes.textures import colour

_LETTERS = list(string.ascii_letters + string.ascii_uppercase + string.digits * 4 + "   :/%.")
_SAMPLES = 2


def _element(rng: Generator, pen: ImageDraw.ImageDraw, x: int, y: int) -> None:
    size, kind = int(np.exp(rng.uniform(3, 4.7))), rng.random()
    rgb = (255, 255, 255) if rng.random() < 0.5 else (colour(rng, "bright") * 255).astype(int)
    ink, edge = (*map(int, rgb), 255), int(rng.integers(0, 5))
    if kind < 0.65:
        count = 1 + rng.integers(4) * (size < 40)
        text = "\n".join("".join(rng.choice(_LETTERS, rng.integers(2, 16))) for _ in range(count))
        font, bold = ImageFont.load_default(size), size // int(rng.integers(14, 80))
        if rng.random() < 0.35:
            panel = (*map(int, colour(rng) * rng.choice([0, 90])), int(rng.integers(130, 256)))
            pen.rounded_rectangle(pen.textbbox((x, y), text, font, stroke_width=9), 2 * edge, panel)
        drop = edge * (rng.random() < 0.3)  # a shadow in place of an outline
        pen.text((x + drop, y + drop), text, "black", font, stroke_width=bold + edge - drop)
        pen.text((x, y), text, ink, font, stroke_width=bold)
    elif kind < 0.8:
        pen.rounded_rectangle((x, y, x + 4 * size, y + size // 2), 6, "#222", "black", edge)
        pen.rounded_rectangle((x, y, x + int(rng.uniform(1, 4) * size), y + size // 2), 6, ink)
    elif kind < 0.9:
        pen.ellipse((x, y, x + size, y + size), ink if edge % 2 else None, ink, edge + 3)
    else:
        pen.regular_polygon((x, y, size / 2), int(rng.integers(3, 7)), 0, ink, "black", edge)


def overlay(rng: Generator, layers: dict[str, Array]) -> None:
    """Draw on each picture of the view, and add the layer "hud": how opaque the drawing is."""
    height, width = layers["input"].shape[:2]
    sheet = Image.new("RGBA", (_SAMPLES * width, _SAMPLES * height))
    for _ in range(rng.integers(3, 9)):
        x, y = (int(rng.integers(-30, length)) for length in sheet.size)
        _element(rng, ImageDraw.Draw(sheet), x, y)
    slant = rng.choice([0, 0, 0.25])
    sheared = cv2.warpAffine(np.asarray(sheet), np.array([[1, -slant, 0], [0, 1, 0]]), sheet.size)
    sheet = Image.fromarray(sheared).resize((width, height), Image.Resampling.BOX)
    drawn = {
        side: np.asarray(Image.alpha_composite(Image.fromarray(picture).convert("RGBA"), sheet))
        for side, picture in layers.items()
        if side in ("input", "target", "traced")
    }
    layers["hud"] = opacity = np.asarray(sheet)[..., 3]
    for side, picture in drawn.items():
        layers[side] = np.where(opacity[..., None] > 127, drawn["input"], picture)[..., :3]
