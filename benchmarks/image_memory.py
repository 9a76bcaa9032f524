"""Measures the memory figures of docs/performance.md, and prints them."""

import tempfile
from pathlib import Path

from PIL import Image

import relume
from relume.bench import in_fresh_process, moving_frames, peak_megabytes
from relume.geometry import Size

SMALL, LARGE = Size(64, 48), Size(8000, 6000)


def peak(source: Path, output: Path, scale: float = 1, **options: int) -> float:
    controls = relume.Controls(scale=scale)
    relume.render_file(source, output, controls=controls, threads=1, **options)
    return peak_megabytes()


def sequence_peak(folder: Path, frames: int) -> float:
    return peak(folder / "%d.png", folder / f"out{frames}", end=frames - 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, frames = Path(name), list(moving_frames(SMALL, 2))
        for number in range(2000):
            Image.fromarray(frames[number % 2]).save(folder / f"{number}.png")
        for count in (50, 2000):
            megabytes = in_fresh_process(sequence_peak, folder, count)
            print(f"{count} frames of {SMALL}: {megabytes:.0f} MB")
        Image.fromarray(frames[0]).resize(LARGE).save(folder / "large.jpg")
        large = in_fresh_process(peak, folder / "large.jpg", folder / "out.jpg", 0.25)
        print(f"{LARGE} at scale 0.25: {large:.0f} MB")


if __name__ == "__main__":
    main()
