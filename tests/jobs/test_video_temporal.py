"""Steadiness over time, with the shipped model, through lossless files."""

import numpy as np
import pytest
from clips import LOSSLESS, render, rgb_frames_of, write_clip
from support import scenery

import relume


def rendered(folder, images, name="in.mkv"):
    source = write_clip(folder / name, images, **LOSSLESS)
    return np.array(
        rgb_frames_of(render(source, f"out-{name}", codec="ffv1", model="default")), float
    )


def test_the_first_frame_after_a_cut_is_a_fresh_start(tmp_path):
    stripes, flat = np.zeros((64, 96, 3), np.uint8), np.full((64, 96, 3), 128, np.uint8)
    stripes[:, np.arange(96) % 8 < 4] = 255
    whole = rendered(tmp_path, [stripes] * 5 + [flat] * 5)
    assert np.array_equal(whole[5:], rendered(tmp_path, [flat] * 5, "flat.mkv"))


def grid(index):
    """Dark lines every eight pixels, moved half a pixel to the right with each frame."""
    rows, columns = np.mgrid[:64, :96]
    ink = np.maximum(
        *(np.clip(1 - abs((d + 4) % 8 - 4), 0, 1) for d in (columns - index / 2, rows))
    )
    return np.dstack([200 - 140 * ink] * 3).round().astype(np.uint8)


@pytest.mark.parametrize("motion", ["estimated", "true", "wrong"])
def test_a_panning_grid_stays_straight(tmp_path, monkeypatch, motion):
    images = [grid(index) for index in range(16)]
    if motion == "estimated":
        last = rendered(tmp_path, images)[-1]
    else:
        vectors = np.broadcast_to(np.float32([-0.5, 0]), (64, 96, 2))
        if motion == "wrong":
            vectors = np.random.default_rng(0).normal(0, 3, vectors.shape)
        renderer = relume.Renderer(threads=1)
        last = [renderer.render(image, motion=vectors) for image in images][-1]
        alone = relume.Renderer(threads=1, seed=15).render(images[-1])
        assert not np.array_equal(last, alone), "the history was not used"
    between_lines = [row for row in range(8, 56) if 2 <= row % 8 <= 6]
    cells = last.mean(2)[between_lines, 12:84].reshape(-1, 9, 8)
    ink = np.maximum(cells.max(2, keepdims=True) - cells - 20, 0)
    centres = (ink * np.arange(8)).sum(2) / ink.sum(2)
    assert abs(centres - 3.5).max() < 0.1


@pytest.mark.parametrize("crossed", [False, True])
def test_what_is_still_neither_flickers_nor_pumps(tmp_path, crossed):
    scene = scenery(128, 96)
    images = [scene.copy() for _ in range(16)]
    for step, image in enumerate(images[4:13] if crossed else ()):
        image[4:12, 3 * step : 3 * step + 8] = 255
    still = rendered(tmp_path, images)[:, 40:, 50:]
    edit = abs(still[0] - scene[40:, 50:]).mean()
    assert edit > 1
    assert abs(np.diff(still, axis=0)).mean((1, 2, 3)).max() < 0.15 * edit
    assert np.ptp(still.mean((1, 2, 3))) < 0.5  # levels of 255
