"""Measures the filters of docs/performance.md: how well each restores a shrunken traced edit."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from relume import resample
from relume.backends.passes import guided_upsample
from relume.geometry import Size


def decibels(source: Path, scale: float) -> list[float]:
    """PSNR from the target, with the bilinear filter and with the guided one."""
    paths = source, source.parents[1] / "target" / source.name
    colour, target = (cv2.imread(str(path)) / np.float32(255) for path in paths)
    size = Size(*colour.shape[1::-1])
    smaller = Size(*(round(side * scale) for side in size))
    edit, small = (resample.area_mean(image, smaller) for image in (target - colour, colour))
    edits = resample.bilinear(edit, size), guided_upsample(edit, small, colour, repeats=False)
    return [cv2.PSNR((colour + one).clip(0, 1), target, 1) for one in edits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a folder that `relume pairs` wrote")
    parser.add_argument("--count", type=int, default=40)
    options = parser.parse_args()
    sources = sorted(options.pairs.glob("train/input/*.png"))
    sources = sources[:: max(1, len(sources) // options.count)][: options.count]
    for scale in (0.75, 0.5, 0.25):
        plain, sharp = np.mean([decibels(source, scale) for source in sources], 0)
        print(
            f"Scale {scale}, {len(sources)} pairs: bilinear {plain:.1f} dB, guided {sharp:.1f} dB"
        )


if __name__ == "__main__":
    main()
