"""Estimated motion: its accuracy, its confidence, and the native twin of its full-size step."""

import cv2
import numpy as np
import pytest
from support import scenery, small_model

import relume
from relume.backends import flow
from relume.backends.cpu import _kernels


def test_flow_follows_a_pan_and_distrusts_what_is_new():
    wide = scenery(200, 128) / np.float32(255)
    previous, current = wide[:, 5:165].copy(), wide[:, :160].copy()  # things move 5 pixels right
    current[60:76, 80:96] = 1
    motion = flow.estimate(previous, current)
    assert np.median(motion.vectors, (0, 1)) == pytest.approx([-5, 0], abs=0.1)
    assert motion.confidence[5:30, 20:].mean() > 0.95
    assert not motion.confidence[:, :7].any()  # came from off screen, and eroded
    assert not motion.confidence[57:79, 77:99].any()


@pytest.mark.parametrize("size", [(641, 385), (1920, 1080)])
def test_flow_on_shrunken_images_is_good_to_a_fraction_of_a_pixel(size):
    previous = scenery(*size) / np.float32(255)
    matrix = cv2.getRotationMatrix2D((300, 200), 0.3, 1.005)
    matrix[:, 2] += 2.3, -0.6
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    current = cv2.warpAffine(previous, matrix, size, flags=flags, borderMode=cv2.BORDER_REFLECT)
    places = np.dstack(np.indices(size[::-1], np.float32)[::-1])
    true = cv2.transform(places, matrix) - places
    motion = flow.estimate(previous, current)
    assert np.linalg.norm(motion.vectors - true, axis=2).mean() < 0.25
    assert motion.confidence.mean() > 0.9


def test_fine_detail_that_the_flow_missed_is_not_trusted():
    previous = np.zeros((384, 384, 3), np.float32)
    previous[:, ::3] = 1  # flat once it is shrunk
    motion = flow.estimate(previous, np.roll(previous, 1, axis=1))
    assert motion is None or not motion.confidence.any()
    assert flow.estimate(previous, previous.copy()).confidence.all()


def test_confidence_falls_with_the_difference_and_with_disagreeing_flows():
    still, agreed = np.zeros((64, 96, 2), np.float32), np.ones((9, 9), bool)
    for difference, want in ((0.02, 1), (0.075, 0.5), (0.13, 0)):
        mismatch = np.full((64, 96), difference, np.float32)
        assert flow.Estimator().confidence(mismatch, agreed) == pytest.approx(want, abs=0.002)
    assert flow.agreement(still, still + 0.49).all()
    assert not flow.agreement(still, still + 0.52).any()


def test_threads_change_nothing():
    previous, threads = scenery(640, 400) / np.float32(255), cv2.getNumThreads()
    motions = []
    try:
        for count in (1, 5):
            cv2.setNumThreads(count)
            motions.append(flow.estimate(previous, np.roll(previous, 3, axis=0)))
    finally:
        cv2.setNumThreads(threads)
    assert np.array_equal(motions[0].vectors, motions[1].vectors)
    assert np.array_equal(motions[0].confidence, motions[1].confidence)


def test_earlier_frames_change_nothing():
    estimator, wide = flow.Estimator(), scenery(200, 70) / np.float32(255)
    for height, width in ((1, 1), (70, 190), (70, 3), (2, 190), (70, 190)):
        frames = [wide[:height, shift : shift + width].copy() for shift in (0, 1, 2)]
        estimator(*frames[:2])
        got, want = estimator(*frames[1:]), flow.estimate(*frames[1:])
        assert np.array_equal(got.vectors, want.vectors)
        assert np.array_equal(got.confidence, want.confidence)


@pytest.mark.parametrize("size", [(1, 1), (70, 21)])
@pytest.mark.parametrize("spread", [0.1, 9])
def test_native_mismatch_matches(isa, size, spread):
    rng, engine = np.random.default_rng(0), relume.create_engine(small_model())
    previous, current = rng.random((2, *size[::-1], 3), np.float32)
    # In 32nds of a pixel, which is all that OpenCV 4 resolves.
    vectors = (rng.normal(-1.5, spread, (*size[::-1], 2)) * 32).round().astype(np.float32) / 32
    got, want = np.empty((2, *size[::-1]), np.float32)
    _kernels.mismatch(engine.isa, engine.pool, previous, current, vectors, got)
    flow.mismatch_of(previous, current, vectors, want)
    np.testing.assert_allclose(got, want, atol=1e-5)
