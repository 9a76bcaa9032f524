"""What each step of a cluster's video job costs, for the sums in docs/performance.md.

Times are this process's CPU time, on one thread of the network.
"""

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from long_clip import write_clip

import relume
from relume.geometry import Size
from relume.jobs.executors import InProcess, WorkerSlot
from relume.jobs.segments import Worker
from relume.jobs.spec import RenderSpec
from relume.jobs.state import Store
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


@contextlib.contextmanager
def one_worker(_, make, *__, **___):
    """A cluster's steps, taken by this process."""
    yield mock.MagicMock(map=InProcess(make(WorkerSlot(1, 0, 1, "cpu"))).map, __len__=lambda _: 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", type=Path, help="a video to use in place of the generated one")
    clip = parser.parse_args().clip
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("relume.jobs.executors.open_cluster", one_worker),
        timed(Worker, "scan", "looking for cuts"),
        timed(Worker, "render", "rendering and encoding"),
        timed(Store, "commit", "committing"),
        timed(VideoWriter, "write", "joining"),
    ):
        clip = clip or write_clip(Path(folder, "in.mp4"), SIZE, FRAMES)
        job = relume.render_file(clip, Path(folder, "out.mp4"), threads=1, cluster="local")
        kilobytes = [path.stat().st_size / job.frames / 1000 for path in (clip, job.output)]
    for name, seconds in spent.items():
        share = seconds / spent["rendering and encoding"]
        print(f"{name}: {1000 * seconds / job.frames:.2f} ms a frame, {share:.2%} of rendering")
    print("{:.0f} kB in and {:.0f} kB out a frame".format(*kilobytes))
    print(f"A segment that begins at no cut renders {RenderSpec.warm_up} frames more.")


if __name__ == "__main__":
    main()
