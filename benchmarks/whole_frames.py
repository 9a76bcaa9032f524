"""Comparisons made in one process: sizes, precisions, and the work beyond the network."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import relume
from relume.arrays import Array
from relume.backends.cpu.renderer import CpuPasses
from relume.bench import (
    best_seconds,
    camera_step,
    model_for,
    moving_frames,
    noise_input,
    peak_megabytes,
)
from relume.geometry import Size
from relume.models.renderer.plan import padded_size


def _network(engine: relume.Engine, size: Size):
    net_input = noise_input(padded_size(engine.layout, size))
    return lambda: engine.run(net_input)


def _in_turns(works: dict, rounds: int) -> dict[str, Array]:
    """Each one's seconds in each round. A machine's speed drifts, so compare within a round."""
    times = [[best_seconds(f, 1, warm=True) for f in works.values()] for _ in range(rounds + 1)]
    return dict(zip(works, np.transpose(times[1:]), strict=True))


def pixel_ratio(
    source: str, small: Size, large: Size, threads: int, repeats: int
) -> tuple[float, float]:
    """The network's time per pixel at `large` over that at `small`, and its time at `large`."""
    model = model_for(source)
    works = {
        size: _network(relume.create_engine(model, backend="native", threads=threads), size)
        for size in (small, large)
    }
    seconds = _in_turns(works, repeats)
    return np.median(seconds[large] / seconds[small]) * small.area / large.area, min(seconds[large])


def render_ratios(model: str, size: Size, threads: int, repeats: int) -> dict[str, float]:
    """`Renderer.render` over `engine.run`, by kind of motion."""
    import cv2

    def stream(motions):
        renderer = relume.Renderer(model, backend="native", threads=threads)
        steps = itertools.cycle(zip(frames, motions, strict=True))

        def render():
            frame, motion = next(steps)
            renderer.render(frame, motion=motion)

        render()
        return render

    frames = list(moving_frames(size, 2))
    places = np.dstack(np.indices(size[::-1], np.float32)[::-1])
    vectors = [cv2.transform(places, camera_step(size, steps)) - places for steps in (-1, 1)]
    works = {
        "network": _network(relume.create_engine(model, backend="native", threads=threads), size),
        "supplied": stream(vectors),
        "estimated": stream(["estimate"] * 2),
    }
    seconds = _in_turns(works, repeats)
    return {
        name: np.median(seconds[name] / seconds["network"]) for name in ("supplied", "estimated")
    }


def scale_ratios(model: str, threads: int, repeats: int) -> tuple[float, float]:
    """At 3840x2160: the guided filter over `engine.run`, and a still over one of 1920x1080."""
    small, large = (next(moving_frames(Size(1920 * n, 1080 * n), 1)) for n in (1, 2))
    renderer = relume.Renderer(model, backend="native", threads=threads)
    passes = CpuPasses(renderer.engine)
    guide, colour = passes.to_colour(small), passes.to_colour(large)
    works = {
        "network": _network(renderer.engine, Size(1920, 1080)),
        "filter": functools.partial(passes.enlarge_edit, -0.2 * guide, guide, colour, False),
        "small": functools.partial(renderer.render, small),
        "large": functools.partial(renderer.render, large),
    }
    seconds = _in_turns(works, repeats)
    return (
        np.median(seconds["filter"] / seconds["network"]),
        np.median(seconds["large"] / seconds["small"]),
    )


def int8_gain(model: str, size: Size, threads: int, repeats: int) -> tuple[float, float, float]:
    """Float's time over int8's, int8's time, and the PSNR between their images."""
    import cv2

    scene = cv2.imread(str(Path(__file__).parents[1] / "docs/courtyard.png"))[..., ::-1]
    frame = cv2.resize(scene, size, interpolation=cv2.INTER_CUBIC) / np.float32(255)
    works = {}
    for name in ("float", "int8"):
        renderer = relume.Renderer(model, backend="native", precision=name, threads=threads)
        works[name] = functools.partial(renderer.render, frame, reset=True)
    seconds = _in_turns(works, repeats)
    decibels = cv2.PSNR(works["float"](), works["int8"](), 1)
    return np.median(seconds["float"] / seconds["int8"]), min(seconds["int8"]), decibels


def render_megabytes(source: str, size: Size, threads: int, frames: int) -> float | None:
    """The whole process's peak. From the second frame on there is history."""
    renderer = relume.Renderer(model_for(source), backend="native", threads=threads)
    frame = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    for _ in range(frames):
        renderer.render(frame, motion="estimate")
    return peak_megabytes()


def video_ratio(
    model: str, clip: Path | None, size: Size, threads: int, repeats: int
) -> tuple[float, Size]:
    """`render_file` from H.264 to H.264, over `engine.run` for as many frames of that size."""
    import av
    from long_clip import SHOT, write_clip

    with tempfile.TemporaryDirectory() as folder:
        if clip is None:
            clip = write_clip(Path(folder, "in.mp4"), size, SHOT)
        with av.open(str(clip)) as file:
            size = Size(file.streams.video[0].width, file.streams.video[0].height)
        network = _network(relume.create_engine(model, backend="native", threads=threads), size)
        before, started = _in_turns({"run": network}, repeats), time.perf_counter()
        job = relume.render_file(
            clip,
            Path(folder, "out.mp4"),
            controls=relume.Controls(scale=1),
            model=model,
            backend="native",
            threads=threads,
        )
        seconds = time.perf_counter() - started
    after = _in_turns({"run": network}, repeats)
    return seconds / job.frames / np.median([before["run"], after["run"]]), size


def start_ratio(model: str, repeats: int) -> float:
    """`relume render` of a small PNG, less the network's time, over importing NumPy."""
    import cv2

    size = Size(256, 256)
    with tempfile.TemporaryDirectory() as folder:
        image = str(Path(folder, "in.png"))
        cv2.imwrite(image, next(moving_frames(size, 1)))
        # An installed package has its bytecode, which the first run writes here.
        settings = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}

        def python(*arguments: str):
            command = [sys.executable, *arguments]
            return lambda: subprocess.run(command, env=settings, check=True, capture_output=True)

        works = {
            "numpy": python("-c", "import numpy"),
            "render": python("-m", "relume", "render", image, "--overwrite", "--model", model),
            "network": _network(relume.create_engine(model, backend="native"), size),
        }
        seconds = _in_turns(works, repeats)
    return np.median((seconds["render"] - seconds["network"]) / seconds["numpy"])
