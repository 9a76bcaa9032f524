"""Measures the memory figures of docs/performance.md: a clip, and one ten times as long."""

import tempfile
from pathlib import Path

from long_clip import write_clip

import relume
from relume.bench import in_fresh_process, peak_megabytes
from relume.geometry import Size
from relume.jobs import segments

SIZE, FRAMES = Size(640, 360), 150


def peak(source: Path, output: Path) -> float:
    segments.MAX_SEGMENT_FRAMES = FRAMES // 2  # so that what a segment leaves behind adds up too
    relume.render_file(source, output, controls=relume.Controls(scale=0.25), threads=1)
    return peak_megabytes()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), []
        for frames in (FRAMES, 10 * FRAMES):
            source = write_clip(folder / f"{frames}.mp4", SIZE, frames)
            peaks.append(in_fresh_process(peak, source, folder / f"out{frames}.mp4"))
            print(f"{frames} frames of {SIZE}: {peaks[-1]:.0f} MB")
        print(f"Ten times the length takes {peaks[1] / peaks[0]:.2f} times the memory.")


if __name__ == "__main__":
    main()
