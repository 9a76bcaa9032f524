import numpy as np
import pytest
from support import scenery, small_model

from relume import Controls, RelumeError, Renderer

FRAME = scenery(96, 64)
STILL = np.zeros((64, 96, 2), np.float32)


@pytest.fixture
def renderer():
    return Renderer(small_model())


def fresh(frame, **options):
    return Renderer(small_model()).render(frame, **options)


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 3), (15, 70), (543, 337)])
def test_any_size(renderer, size):
    frame = scenery(*size)
    for _ in range(2):
        result = renderer.render(frame, motion="estimate")
        assert (result.shape, result.dtype) == (frame.shape, frame.dtype)
        assert not np.array_equal(result, frame)


def test_nvidia_network_renders_one_pixel(model_31):
    assert not np.array_equal(Renderer(model_31).render(FRAME[:1, :1]), FRAME[:1, :1])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_zero_intensity_is_exact_and_alpha_is_untouched(backend, dtype):
    values = np.random.default_rng(0).random((40, 30, 4))
    frame = (values * 3 - 1 if dtype == np.float32 else values * np.iinfo(dtype).max).astype(dtype)
    renderer, original = Renderer(small_model(), backend=backend), frame.copy()
    assert np.array_equal(renderer.render(frame, controls=Controls(intensity=0)), original)
    assert np.array_equal(renderer.render(frame)[..., 3], original[..., 3])
    assert np.array_equal(frame, original)


def test_values_outside_the_range_survive_and_nan_does_not_spread(renderer):
    frame = FRAME / np.float32(255)
    frame[5, 5], frame[9, 9, 0], frame[20, 20] = 40, np.nan, np.inf
    result = renderer.render(frame)
    assert (result[5, 5] >= 39).all()
    assert np.array_equal(np.isfinite(result), np.isfinite(frame))


def test_backends_agree_over_a_clip(isa):
    native, reference = (Renderer(small_model(), backend=name) for name in ("native", "torch"))
    for shift in range(4):
        frame = scenery(120, 64)[:, shift : shift + 96]  # not contiguous
        got, want = (r.render(frame, motion="estimate").astype(int) for r in (native, reference))
        assert abs(got - want).max() <= (2 if "bf16" in isa else 1)


def test_intensity_scales_the_edit_and_leaves_the_history_alone(renderer):
    frame = FRAME / np.float32(255)
    half = renderer.render(frame, controls=Controls(intensity=0.5))
    other = Renderer(small_model())
    np.testing.assert_allclose(2 * (half - frame), other.render(frame) - frame, atol=1e-6)
    assert np.array_equal(renderer.render(frame, motion=STILL), other.render(frame, motion=STILL))


def test_history_needs_motion_but_the_counter_does_not(renderer):
    renderer.render(FRAME)
    second = renderer.render(FRAME)
    assert np.array_equal(second, Renderer(small_model(), seed=1).render(FRAME))
    assert not np.array_equal(second, fresh(FRAME))
    third = renderer.render(FRAME, motion=STILL)
    assert not np.array_equal(third, Renderer(small_model(), seed=2).render(FRAME))


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (FRAME, {"reset": True}),
        (FRAME, {"controls": Controls(tone=0.5)}),
        (FRAME, {"controls": Controls(structure=0.5)}),
        (FRAME[:40], {}),
    ],
)
def test_what_resets(renderer, frame, options):
    renderer.render(FRAME)
    assert np.array_equal(
        renderer.render(frame, motion="estimate", **options), fresh(frame, **options)
    )


@pytest.mark.parametrize("motion", ["estimate", STILL])
def test_the_frame_after_a_cut_is_a_fresh_start(renderer, motion):
    stripes, flat = np.zeros_like(FRAME), np.full_like(FRAME, 128)
    stripes[:, np.arange(96) % 8 < 4] = 255
    for _ in range(5):
        renderer.render(stripes, motion=motion)
    assert np.array_equal(renderer.render(flat, motion=motion), fresh(flat))


def test_mask(renderer):
    mask = np.zeros((64, 96), np.uint8)
    mask[:, 48:] = 255
    result = renderer.render(FRAME, mask=mask)
    assert np.array_equal(result[:, :48], FRAME[:, :48])
    assert not np.array_equal(result[:, 48:], FRAME[:, 48:])
    halves = np.broadcast_to(np.float32([1, 0.5, 0.25]), FRAME.shape)
    assert np.array_equal(
        fresh(FRAME, mask=halves), fresh(FRAME, controls=Controls(tone=0.5, structure=0.25))
    )


@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (FRAME[..., 0], {}, "3 or 4"),
        (FRAME[:0], {}, "3 or 4"),
        (FRAME / 255, {}, "float64"),
        ("shot.png", {}, "NumPy array"),
        (np.broadcast_to(FRAME[0, 0], (16_384, 16_384, 3)), {}, "limit"),
        (FRAME, {"motion": STILL[:5]}, r"shape \[64, 96, 2\]"),
        (FRAME, {"motion": "guess"}, "estimate"),
        (FRAME, {"motion": STILL + np.nan}, "NaN"),
        (FRAME, {"mask": np.ones((3, 3))}, r"shape \[64, 96\]"),
        (FRAME, {"mask": np.full((64, 96), 2.0)}, "outside 0..1"),
        (FRAME, {"controls": {"tone": 1}}, "relume.Controls"),
    ],
)
def test_bad_input_is_refused_and_costs_no_history(renderer, frame, options, cause):
    untroubled = Renderer(small_model())
    for each in (renderer, untroubled):
        each.render(FRAME)
    with pytest.raises(RelumeError, match=cause):
        renderer.render(frame, **options)
    assert np.array_equal(*(each.render(FRAME, motion=STILL) for each in (renderer, untroubled)))


@pytest.mark.parametrize("name", ["intensity", "tone", "structure"])
@pytest.mark.parametrize("value", [-0.1, 2.1, float("nan"), "1", None])
def test_bad_controls(name, value):
    with pytest.raises(RelumeError, match=f"{name} is .* from 0 to"):
        Controls(**{name: value})
