"""Makes the README's picture from courtyard.png, our own render of a scene in no pair set.

It needs the `still` extra.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import relume


def main() -> None:
    folder = Path(__file__).parent
    frame = np.asarray(Image.open(folder / "courtyard.png"))
    panels = {"Input": frame}
    panels |= {
        f"--model {name}": relume.Renderer(name).render(frame) for name in ("default", "still")
    }
    sheet = Image.fromarray(np.hstack(list(panels.values())))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(40)
    for index, label in enumerate(panels):
        corner = index * frame.shape[1] + 16, 12
        pen.text(corner, label, "white", font, stroke_width=3, stroke_fill="black")
    sheet.save(folder / "before-after.jpg", quality=90, subsampling=0)


if __name__ == "__main__":
    main()
