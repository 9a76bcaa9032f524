"""Two one-core workers of a Ray cluster, against two one-core jobs side by side.

Run it on an otherwise idle machine. Each job is a new process, and Ray is running already.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from long_clip import write_clip

import relume
from relume.bench import in_fresh_process
from relume.geometry import Size

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

SIZE = Size(960, 540)


def job(source: Path, output: Path, cluster: str | None) -> float:
    """Returns when its model was loaded, and its workers ready."""
    reports: list[float] = []
    options = {"device": "cpu", "threads": 1, "cluster": cluster}
    relume.render_file(source, output, progress=lambda *_: reports.append(time.time()), **options)
    return reports[0]


def seconds_for(*jobs: tuple[Path, Path, str | None]) -> tuple[float, float]:
    """In all, and from the moment when the first was ready."""
    started = time.time()
    with ThreadPoolExecutor(len(jobs)) as pool:
        ready = min(pool.map(lambda arguments: in_fresh_process(job, *arguments), jobs))
    return time.time() - started, time.time() - ready


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200, help="for each core")
    frames = parser.parse_args().frames
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        half, whole = (write_clip(folder / f"{n}.mp4", SIZE, n * frames) for n in (1, 2))
        apart = seconds_for(*((half, folder / f"{n}.mp4", None) for n in "ab"))
        from ray_cluster import two_nodes  # here, so that the jobs above do not import Ray

        with two_nodes() as cluster:
            spread = seconds_for((whole, folder / "c.mp4", cluster.address))
    print(f"{2 * frames} frames of {SIZE}")
    for span, jobs, workers in zip(("In all", "Once ready"), apart, spread, strict=True):
        print(f"{span}: two jobs {jobs:.1f} s, the cluster {workers:.1f} s: {jobs / workers:.0%}")


if __name__ == "__main__":
    main()
