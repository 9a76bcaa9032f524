"""How a model behaves over time and under its sliders, on held-out inputs."""

import itertools
from collections.abc import Sequence

import numpy as np

from relume.arrays import Array
from relume.pipeline.controls import Controls
from relume.pipeline.renderer import Renderer
from relume.training.evaluation.measures import psnr

_FRAMES = 12  # of a clip; the first half is left for the history to settle
_STOPS = (0, 0.25, 0.5, 0.75, 1)


def flicker(renderer: Renderer, picture: Array, pace: int) -> float:
    """The mean change in levels from frame to frame, as a view pans `pace` pixels a frame."""
    width = picture.shape[1] - pace * _FRAMES
    motion = np.full((len(picture), width, 2), (pace, 0), np.float32)
    outputs = [
        renderer.render(picture[:, pace * n : pace * n + width], motion=motion, reset=n == 0)
        for n in range(_FRAMES)
    ][_FRAMES // 2 :]
    pairs = itertools.pairwise(outputs)
    return float(255 * np.mean([abs(a[:, pace:] - b[:, : width - pace]).mean() for a, b in pairs]))


def after_cut(renderer: Renderer, old: Array, new: Array) -> float:
    """PSNR between the first frame after a cut and a fresh start."""
    size = tuple(slice(min(sides)) for sides in zip(old.shape[:2], new.shape[:2], strict=True))
    renderer.render(old[size], reset=True)
    return psnr(
        renderer.render(new[size], motion="estimate"), renderer.render(new[size], reset=True)
    )


def slider(renderer: Renderer, frames: Sequence[Array], name: str) -> list[float]:
    """The distance from the input in dB at each stop, with the other slider at 0."""
    distances = []
    for stop in _STOPS:
        controls = Controls(tone=stop * (name == "tone"), structure=stop * (name == "structure"))
        scores = [psnr(renderer.render(f, controls=controls, reset=True), f) for f in frames]
        distances.append(float(np.mean(scores)))
    return distances
