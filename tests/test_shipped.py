"""What users rely on in the shipped model, on a held-out pair of our own."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import FIXTURES

import relume
from relume.training.evaluation.baseline import best_filter
from relume.training.evaluation.measures import psnr

# The middle of the first view of each of the 13 held-out scenes, side by side.
FRAMES, TARGETS = (
    np.array(np.hsplit(np.asarray(Image.open(FIXTURES / f"held-out-{side}.png")), 13))
    / np.float32(255)
    for side in ("input", "target")
)
SIDE = FRAMES.shape[1]


def render(**controls):
    renderer, controls = relume.Renderer(), relume.Controls(**controls)
    return [renderer.render(frame, controls=controls, reset=True) for frame in FRAMES]


def score(pictures, others):
    return np.mean([psnr(a, b) for a, b in zip(pictures, others, strict=True)])


def test_every_shipped_model_is_small_and_has_a_card():
    models = list((Path(relume.__file__).parent / "weights" / "shipped").glob("*.safetensors"))
    assert relume.load_model("default").name in [path.stem for path in models]
    for path in models:
        assert path.stat().st_size <= 10e6
        assert "CC BY" in path.with_suffix(".md").read_text(encoding="utf-8")


def test_it_beats_the_best_filter(isa):
    filtered = map(best_filter(list(zip(FRAMES, TARGETS, strict=True))), FRAMES)
    assert score(render(), TARGETS) > score(filtered, TARGETS) + 1.5


def test_it_draws_the_same_in_a_large_frame():
    renderer, margins = relume.Renderer(), [(2 * SIDE, 2 * SIDE)] * 2 + [(0, 0)]
    middle = slice(2 * SIDE, 3 * SIDE)
    large = [
        renderer.render(np.pad(frame, margins, "symmetric"))[middle, middle] for frame in FRAMES
    ]
    assert score(large, TARGETS) > score(render(), TARGETS) - 1


@pytest.mark.parametrize(("control", "other"), [("tone", "structure"), ("structure", "tone")])
def test_each_slider_acts_steadily(control, other):
    distances = [
        score(render(**{control: value, other: 0}), FRAMES) for value in (0, 0.33, 0.67, 1)
    ]
    assert distances[0] > 45
    assert (np.diff(distances) < -1).all()


def test_a_still_clip_neither_flickers_nor_drifts():
    still, clips = np.zeros((SIDE, SIDE, 2), np.float32), []
    for frame in FRAMES:
        renderer = relume.Renderer()
        clips.append([renderer.render(frame, motion=still) for _ in range(30)])
    first, *_, previous, last = np.swapaxes(clips, 0, 1)
    assert abs(last - previous).mean() * 255 < 0.2
    assert score(last, TARGETS) > score(first, TARGETS) - 0.5
