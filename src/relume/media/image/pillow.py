"""What the formats that go through Pillow share."""

import io
import math
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from relume.arrays import Array


def samples(pil_image: Image.Image) -> Array:
    """8-bit grey or RGB, with alpha if the image has any kind of transparency."""
    mode = "L" if Image.getmodebase(pil_image.mode) == "L" else "RGB"
    if pil_image.has_transparency_data:
        mode += "A"
    return np.asarray(pil_image if pil_image.mode == mode else pil_image.convert(mode))


def to_image(samples: Array) -> Image.Image:
    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def encoded(samples: Array, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    to_image(samples).save(buffer, format, **options)
    return buffer.getvalue()


def density(x: float, y: float, per_inch: float | None) -> dict[str, Any]:
    """`Metadata`'s fields for pixels per unit. Without units `per_inch`, only the ratio counts."""
    if not (0 < x < 2**32 and 0 < y < 2**32):
        return {}
    return {"aspect": y / x, "dpi": (x * per_inch, y * per_inch) if per_inch else None}


def ratio(value: float | Fraction) -> tuple[int, int]:
    """The nearest numerator and denominator that fit in 16 bits."""
    value = min(Fraction(value), Fraction(65535))
    return value.limit_denominator(65535 // max(math.ceil(value), 1)).as_integer_ratio()
