"""The frame pipeline's steps: worked values, and the native twins against NumPy's."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support import relative_rms, scenery, small_model

import relume
from relume.backends.base import FrameInputs
from relume.backends.cpu.renderer import CpuPasses
from relume.backends.passes import (
    PixelPasses,
    catmull_rom_weights,
    centre,
    gaussian_noise,
    make_input,
    mirror,
    noise_integers,
)
from relume.geometry import Size
from relume.models.renderer.layout import Layout, Level
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import padded_size


@pytest.fixture(params=[PixelPasses, CpuPasses])
def pixels(request):
    return request.param(relume.create_engine(small_model()))


def grey(value):
    return np.full((1, 1, 3), value, np.float32)


def random_inputs(width, height):
    colour, history, mask = np.random.default_rng(0).random((3, height, width, 3), np.float32)
    return FrameInputs(colour, history, mask[..., 0].copy(), mask, 0.7, 0.3, 2**32 - 5)


@pytest.mark.parametrize(
    ("x", "y", "counter", "integers", "values"),
    [
        (0, 0, 0, (9653346, 4756067, 11369803, 12969588), (-0.219604, 1.028320, 0.127319)),
        (1, 0, 0, (2530865, 3960466, 14726869, 14427493), (0.170166, 1.937500, 0.325439)),
        (0, 1, 0, (1254652, 4635569, 10440990, 12905293), (-0.374756, 2.246094, 0.117310)),
        (0, 0, 1, (8098557, 11021557, 13874273, 8117985), (-0.666016, -1.006836, -0.613281)),
        (100, 200, 7, (12514611, 4625829, 7327791, 12812593), (-0.123230, 0.755859, 0.110596)),
        (1919, 1151, 1000, (5752025, 10829879, 5586880, 3506853), (-0.893066, -1.159180, 0.377686)),
    ],
)
def test_noise(x, y, counter, integers, values):
    where = np.array([x]), np.array([y]), counter
    assert tuple(np.concatenate(noise_integers(*where))) == integers
    assert gaussian_noise(*where)[0].tolist() == pytest.approx(values, rel=1e-3)


def test_noise_over_a_padded_input():
    y, x = np.indices((320, 320))
    sums = [int(draw.sum(dtype=np.int64)) for draw in noise_integers(x, y, 0)]
    assert sums == [857027548714, 859736107502, 859425234343, 857151942535]


def test_colour_coding():
    coded = centre(np.array([0, 0.1, 128 / 255, 0.75, 1], np.float32))
    assert coded.astype(np.float16).view(np.uint16).tolist() == [
        0xAC00,
        0xAA66,
        0x0C00,
        0x2800,
        0x2C00,
    ]


def test_padding_reflects_once():
    assert mirror(4, 10).tolist() == [0, 1, 2, 3, 2, 1, 0, 0, 0, 0]


def test_input_channels():
    first = make_input(FrameInputs(grey(0.75), tone=0.5, structure=0.25), Size(8, 8))
    assert (first[..., 3:] == [1, *[1 / 32] * 6, 0, 0.5, 0.25, -1, -1, 0]).all()
    assert first[0, 1, :3].tolist() == pytest.approx([0.170166, 1.9375, 0.325439], rel=1e-3)
    later = FrameInputs(grey(0.75), grey(0.25), grey(0.25)[..., 0], np.float32([[[1, 0.5, 0]]]))
    assert make_input(later, Size(8, 8))[0, 0, 7:13].tolist() == [*[1 / 64] * 3, 0, 0.5, 0]


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"style": 2, "skin": 1.0}, [2 / 128, 0.5, 0.125, -1, -1]),
        ({"auto_mask": True, "mask": None}, [0, 1, 1, 0.5, 0.5]),
        ({"auto_mask": True, "mask": None, "skin": np.nan, "mask_blend": 2}, [0, 1, 1, 0.5, 0.5]),
        ({"auto_mask": True, "mask": None, "skin": 0.0}, [0, 1, 1, 0, 0.5]),
        ({"auto_mask": True, "skin": 0.0}, [0, 0.5, 0.125, -1, -1]),
        ({"mask_blend": 1}, [0, 0.5, 0.125, -1, -1]),
        ({"auto_mask": True, "skin": 0.0, "mask_blend": 1}, [0, 0.5, 1, 0.0625, 0.3125]),
        ({"auto_mask": True, "skin": 0.0, "mask_blend": 2}, [0, 0.5, 1, 0, 0.125]),
        ({"auto_mask": True, "skin": 0.0, "mask_blend": 3}, [0, 0.5, 1, 0.125, 0.5]),
    ],
)
def test_control_channels(isa, settings, want):
    mask = np.float32([[[1, 0.5, 0.25]]])
    inputs = replace(FrameInputs(grey(0.5), mask=mask, structure=0.5), **settings)
    made = make_input(inputs, Size(8, 8))
    assert (made[..., 10:15] == want).all()
    engine = relume.create_engine(small_model())
    error = relative_rms(engine.run_frame(inputs), engine.run(made))
    assert error < (0.01 if "bf16" in isa else 1e-4)


@pytest.mark.parametrize("patch", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (3, 50), (70, 45)])
@pytest.mark.parametrize("without", [(), ("mask", "confidence"), ("history", "confidence")])
def test_input_channels_made_by_window_match(isa, patch, size, without):
    layout = Layout((Level(32, 1),), Level(32, 1), patch=patch)
    engine = relume.create_engine(stand_in(layout), precision="float")
    inputs = replace(random_inputs(*size), **dict.fromkeys(without))
    want = engine.run(make_input(inputs, padded_size(layout, inputs.size)))
    # Now and then a noise value lands on the neighbouring half. BF16 turns any such change into its
    # own rounding noise, so the FP32 builds of the same code are the tight check.
    assert relative_rms(engine.run_frame(inputs), want) < (0.01 if "bf16" in isa else 1e-4)


@pytest.mark.parametrize(
    ("f", "weights", "total"),
    [
        (0.0, (0, 1, 0, 0), 1),
        (0.25, (-0.0703125, 0.8671875, 0.2265625, -0.0234375), 0.9912109),
        (0.5, (-0.0625, 0.5625, 0.5625, -0.0625), 0.984375),
    ],
)
def test_history_filter(pixels, f, weights, total):
    assert catmull_rom_weights(np.float64(f)) == pytest.approx(weights)
    history = np.zeros((9, 9, 3), np.float32)
    history[4, 4] = 1
    want = np.outer(weights[::-1], weights[::-1]) / total
    want[::3, ::3] = 0
    got = pixels.reproject(history, np.full((9, 9, 2), f, np.float32))
    np.testing.assert_allclose(got[2:6, 2:6, 0], want, atol=1e-6)


def test_motion_points_to_where_a_thing_was(pixels):
    history = random_inputs(9, 7).colour
    moved = pixels.reproject(history, np.tile(np.float32([-3, 1]), (7, 9, 1)))
    np.testing.assert_allclose(moved[:-1, 3:], history[1:, :-3], atol=1e-6)
    np.testing.assert_allclose(moved[-1, 0], history[-1, 0], atol=1e-6)  # the edge is clamped


def test_worked_blend(pixels):
    inputs = FrameInputs(grey(0.5), grey(np.float16(0.6)))
    head = np.float32([[[*[np.float16(0.2)] * 3, 1]]])
    alone = pixels.blend_history(replace(inputs, history=None), head, 0.73974609375)
    predicted = pixels.blend_history(inputs, head, 0.73974609375)
    assert (alone[0, 0, 0], predicted[0, 0, 0]) == pytest.approx((0.549988, 0.577087), abs=1e-6)
    output = pixels.apply_edit(inputs.colour, inputs, predicted, 0.45)
    cut_to_half = (output.view(np.uint32) & 0xFFFFE000).view(np.float32)  # as the original writes
    assert cut_to_half[0, 0, 0] == pytest.approx(0.534668, abs=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("size", [(1, 1), (83, 21)])
@pytest.mark.parametrize("channels", [3, 4])
def test_native_pixel_work_matches(isa, dtype, size, channels):
    rng, inputs, engine = (
        np.random.default_rng(0),
        random_inputs(*size),
        relume.create_engine(small_model()),
    )
    width, height = size
    frame = rng.random((height, width, channels))
    frame = (frame * 1.4 - 0.2 if dtype == np.float32 else frame * np.iinfo(dtype).max).astype(
        dtype
    )
    motion = (
        rng.normal(size=(height, width, 2)) * rng.choice([1, 9, 1e30], (height, width, 1))
    ).astype("f4")
    head = rng.normal(0, 2, (height + 3, width + 5, 4)).astype(np.float32)
    head[0, :2, 3] = -1e4, 1e4
    smooth = rng.normal(-1.5, 0.15, (height, width, 2)).astype(np.float32)
    plain = FrameInputs(inputs.colour)
    for step, arguments, tolerance in [
        ("to_colour", (frame,), 1e-7),
        ("reproject", (inputs.history, motion), 1e-5),
        ("reproject", (inputs.history, smooth), 1e-5),
        ("blend_history", (inputs, head, 1.2), 1e-6),
        ("blend_history", (plain, head, 1.2), 1e-6),
        ("blend_history", (replace(inputs, confidence=None), head, 0.7), 1e-6),
        ("apply_edit", (frame, plain, inputs.history, 0.4), 1e-6 if dtype == np.float32 else 1),
        ("apply_edit", (frame, inputs, inputs.history, 1.7), 1e-6 if dtype == np.float32 else 1),
    ]:
        got, want = (getattr(twin(engine), step)(*arguments) for twin in (CpuPasses, PixelPasses))
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want.astype(float), atol=tolerance, err_msg=step)


@pytest.mark.parametrize("motion", [None, "estimate"])
def test_a_stream_allocates_no_image_after_its_first_frames(motion):
    renderer, frame = relume.Renderer(small_model()), scenery(512, 384)
    for _ in range(3):
        renderer.render(frame, motion=motion)
    tracemalloc.start()
    try:
        renderer.render(frame, motion=motion)
        most = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The flow's small pictures come to less than one float32 picture of the frame's size.
    assert most < frame.size * (4 if motion else 0.1)


def test_a_result_is_not_reused_while_a_view_of_it_lives():
    renderer, frame = relume.Renderer(small_model()), scenery(32, 32)
    corner = renderer.render(frame)[:8]
    want = corner.copy()
    for _ in range(3):
        renderer.render(255 - frame)
    assert np.array_equal(corner, want)
