"""Makes the before-and-after of courtyard.png, our own render of a scene in no pair set."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import relume


def main() -> None:
    folder = Path(__file__).parent
    frame = np.asarray(Image.open(folder / "courtyard.png"))
    sheet = Image.fromarray(np.hstack([frame, relume.Renderer().render(frame)]))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(26)
    for x, label in ((0, "Input"), (frame.shape[1], "Relume")):
        pen.text((x + 16, 12), label, "white", font, stroke_width=2, stroke_fill="black")
    sheet.save(folder / "before-after.jpg", quality=92, subsampling=0)


if __name__ == "__main__":
    main()
