"""What each step of a cluster's video job costs, for the sums in docs/scaling.md.

Times are this process's CPU time, on one thread of the network.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from long_clip import write_clip

import relume
from relume.geometry import Size
from relume.jobs.segments import orders
from relume.jobs.segments.crews import Crew
from relume.jobs.segments.store import Store
from relume.jobs.segments.worker import Worker
from relume.jobs.video import Clip
from relume.media.video.writer import VideoWriter

SIZE, FRAMES = Size(1920, 1080), 24
spent: dict[str, float] = defaultdict(float)


def timed(owner: type, method: str, name: str):
    original = getattr(owner, method)

    def call(*arguments):
        started = time.process_time()
        result = original(*arguments)
        spent[name] += time.process_time() - started
        return result

    return mock.patch.object(owner, method, call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", type=Path, help="a video to use in place of the generated one")
    clip, joining = parser.parse_args().clip, Crew.__init__

    def as_cluster(crew: Crew, job: Clip, worker: Worker) -> None:
        """A cluster's steps, taken by this process."""
        joining(crew, job, worker)
        crew.sole_worker = None

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Crew, "__init__", as_cluster),
        timed(Worker, "scan", "looking for cuts"),
        timed(Worker, "render", "rendering and encoding"),
        timed(Store, "commit", "committing"),
        timed(VideoWriter, "write", "joining"),
    ):
        clip = clip or write_clip(Path(folder, "in.mp4"), SIZE, FRAMES)
        job = relume.render_file(clip, Path(folder, "out.mp4"), device="cpu", threads=1)
        kilobytes = [path.stat().st_size / job.frames / 1000 for path in (clip, job.output)]
    for name, seconds in spent.items():
        share = seconds / spent["rendering and encoding"]
        print(f"{name}: {1000 * seconds / job.frames:.2f} ms a frame, {share:.2%} of rendering")
    print("{:.0f} kB in and {:.0f} kB out a frame".format(*kilobytes))
    print(f"A segment that begins at no cut renders {orders.WARM_UP} frames more.")


if __name__ == "__main__":
    main()
