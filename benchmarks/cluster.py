"""Two one-core workers of a Ray cluster, against two one-core jobs side by side.

Run it on an otherwise idle machine. Each command is timed from its start to its exit.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from long_clip import write_clip

from relume.network.geometry import Size

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from local_cluster import two_nodes

SIZE = Size(960, 540)


def seconds_for(*jobs: list[object]) -> float:
    started, command = time.perf_counter(), [sys.executable, "-m", "relume", "render"]
    runs = [subprocess.Popen([*command, *map(str, job), "--device", "cpu"]) for job in jobs]
    if any([run.wait() for run in runs]):  # noqa: C419  (all are waited for)
        sys.exit("A job failed.")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=150, help="for each core")
    frames = parser.parse_args().frames
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        half, whole = (write_clip(folder / f"{n}.mp4", SIZE, n * frames) for n in (1, 2))
        apart = seconds_for(*([half, "-o", folder / f"{n}.mp4", "--threads", 1] for n in "ab"))
        with two_nodes() as cluster:
            spread = seconds_for([whole, "-o", folder / "c.mp4", "--cluster", cluster.address])
    print(
        f"{2 * frames} frames of {SIZE}: {apart:.1f} s as two jobs, {spread:.1f} s on the cluster"
    )
    print(f"The cluster has {apart / spread:.0%} of the throughput.")


if __name__ == "__main__":
    main()
