"""What users rely on in the shipped model, on a held-out pair of our own."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import FIXTURES

import relume
from relume.training.evaluate import best_filter_scores, psnr

FRAME, TARGET = (
    np.asarray(Image.open(FIXTURES / f"held-out-{side}.png")) / np.float32(255)
    for side in ("input", "target")
)
STILL = np.zeros((*FRAME.shape[:2], 2), np.float32)


def render(**controls):
    return relume.Renderer().render(FRAME, controls=relume.Controls(**controls))


def test_every_shipped_model_is_small_and_has_a_card():
    models = list((Path(relume.__file__).parent / "weights" / "shipped").glob("*.safetensors"))
    assert relume.load_model("default").name in [path.stem for path in models]
    for path in models:
        assert path.stat().st_size <= 10e6
        assert "CC BY" in path.with_suffix(".md").read_text(encoding="utf-8")


def test_it_beats_a_filter_fitted_to_the_pair(isa):
    assert psnr(render(), TARGET) > best_filter_scores([(FRAME, TARGET)])[0] + 1


def test_it_draws_the_same_in_a_large_frame():
    height, width = FRAME.shape[:2]
    large = relume.Renderer().render(
        np.pad(FRAME, [(height,) * 2, (2 * width,) * 2, (0, 0)], "symmetric")
    )
    assert psnr(large[height:-height, 2 * width : -2 * width], TARGET) > psnr(render(), TARGET) - 1


@pytest.mark.parametrize(("control", "other"), [("tone", "structure"), ("structure", "tone")])
def test_each_slider_acts_steadily(control, other):
    distances = [psnr(render(**{control: value, other: 0}), FRAME) for value in (0, 0.33, 0.67, 1)]
    assert distances[0] > 45
    assert (np.diff(distances) < -1).all()


def test_a_still_clip_neither_flickers_nor_drifts():
    renderer = relume.Renderer()
    frames = [renderer.render(FRAME, motion=STILL) for _ in range(40)]
    assert abs(frames[-1] - frames[-2]).mean() * 255 < 0.2
    assert psnr(frames[-1], TARGET) > psnr(frames[0], TARGET) - 0.5
