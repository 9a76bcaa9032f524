"""Animated GIF, WebP, PNG and AVIF."""

import itertools

import numpy as np
import pytest
from image_support import MODEL, ZERO, chunk, render, with_chunks
from PIL import Image, ImageSequence
from support import scenery

import relume
from relume.media.image import display

SUFFIXES = [".gif", ".webp", ".png", ".avif"]
DELAYS = [40, 100, 20, 500]


def animation(path, *, clear=False, loop=3):
    frames = [
        np.dstack(
            [scenery(48, 24)[:, 2 * k : 2 * k + 32] // 32 * 32, np.full((24, 32), 255, np.uint8)]
        )
        for k in range(4)
    ]
    for k, frame in enumerate(frames if clear else ()):
        frame[:, 6 * k : 6 * k + 6] = 0
    first, *rest = (Image.fromarray(frame if clear else frame[..., :3]) for frame in frames)
    options = {".gif": {"disposal": 2}, ".webp": {"lossless": True}}.get(path.suffix, {})
    first.save(path, save_all=True, append_images=rest, duration=DELAYS, loop=loop, **options)
    return path


def played(path):
    """The frames as they are seen, their delays, and the number of loops that the file states."""
    frames, delays = [], []
    with Image.open(path) as image:
        loop = image.info.get("loop")
        for frame in ImageSequence.Iterator(image):
            pixels = np.array(frame.convert("RGBA"))
            frames.append(pixels * (pixels[..., 3:] > 0))
            delays.append(round(frame.info["duration"]))
    return np.array(frames), delays, loop


@pytest.mark.parametrize("clear", [False, True])
@pytest.mark.parametrize(("source", "target"), list(itertools.product(SUFFIXES[:3], SUFFIXES)))
def test_frames_and_timing_are_kept(tmp_path, source, target, clear):
    path = animation(tmp_path / f"in{source}", clear=clear)
    before, after = played(path), played(render(path, f"out{target}", controls=ZERO))
    assert after[1] == DELAYS
    if target == ".avif":
        assert abs(after[0] - before[0].astype(int)).mean() < 3
        return
    assert np.array_equal(after[0], before[0])
    # A GIF counts its repeats, and the others their plays.
    assert after[2] + (target == ".gif") == before[2] + (source == ".gif")


@pytest.mark.parametrize("loop", [0, 1, 4])
def test_an_avif_keeps_its_loops(tmp_path, loop):
    avif = render(animation(tmp_path / "in.webp", loop=loop), "once.avif")
    assert played(render(render(avif, "twice.avif"), "back.webp"))[1:] == (DELAYS, loop)


def test_a_gif_that_plays_once_still_does(tmp_path):
    assert played(render(animation(tmp_path / "in.gif", loop=None)))[2] is None


def test_history_passes_between_the_frames(tmp_path):
    source, renderer, reports = animation(tmp_path / "in.webp"), relume.Renderer(MODEL), []
    want = [renderer.render(frame, motion="estimate") for frame in played(source)[0]]
    got = played(render(source, progress=lambda *report: reports.append(report)))[0]
    assert np.array_equal(got, want)
    assert reports[-1] == (4, 4)


def test_an_edited_gif_is_close_to_its_full_colours(tmp_path):
    source = animation(tmp_path / "in.gif", clear=True)
    gif, full = (played(render(source, name))[0] for name in ("out.gif", "out.png"))
    assert np.array_equal(gif[..., 3], full[..., 3])
    assert abs(gif - full.astype(int)).mean() < 5


def test_an_hdr_animation_is_tone_mapped_for_avif(tmp_path, caplog):
    source = with_chunks(animation(tmp_path / "in.png"), chunk(b"cICP", bytes([9, 16, 0, 1])))
    first = played(render(source, "out.avif", controls=ZERO))[0][0]
    assert abs(first[..., :3] - 255 * display.preview(source)).mean() < 3
    assert "tone-mapped" in caplog.text


def test_frames_are_never_dropped(tmp_path):
    source = animation(tmp_path / "in.gif")
    with pytest.raises(relume.RelumeError, match=r"4 frames.*\.webp"):
        render(source, "out.jpg")
