"""Each measure of `relume eval`, on pictures whose score is known."""

import cv2
import numpy as np
import pytest
from support import scenery
from training_support import own_pairs, small_judge, write_images

from relume import RelumeError, Renderer
from relume.training.data.pairs import PairSet
from relume.training.evaluation import metrics, report
from relume.training.evaluation.baselines import best_filter
from relume.training.evaluation.renderer import PairEvaluation

FRAME, OTHER, THIRD = (scenery(96, 96, seed) / np.float32(255) for seed in range(3))


def test_the_baseline_finds_a_tone_curve():
    found = best_filter([(frame, frame**1.3) for frame in (FRAME, OTHER)])
    assert metrics.psnr(found(OTHER), OTHER**1.3) > 55


def test_beyond_a_filter_is_the_share_that_no_filter_explains():
    sharp = FRAME**0.9 + 0.3 * (FRAME - cv2.GaussianBlur(FRAME, (0, 0), 3))
    assert metrics.beyond_filter(FRAME, sharp) < 0.01
    assert metrics.beyond_filter(FRAME, FRAME + 0.1 * (OTHER - OTHER.mean())) > 0.85


def test_true_light_follows_the_traced_edit_and_not_exposure():
    traced = FRAME + 0.1 * OTHER
    assert metrics.true_light(FRAME, FRAME + 0.02 * OTHER + 0.1, traced) == pytest.approx(1, 1e-3)
    assert abs(metrics.true_light(FRAME, FRAME + 0.1 * THIRD, traced)) < 0.3


def test_grid_is_one_for_a_smooth_edit_and_high_for_blocks():
    noise = np.random.default_rng(0).normal(size=FRAME.shape).astype(np.float32)
    smooth = cv2.GaussianBlur(noise, (0, 0), 2)
    assert metrics.grid(FRAME, FRAME + smooth) == pytest.approx(1, abs=0.05)
    assert metrics.grid(FRAME, FRAME + smooth[::2, ::2].repeat(2, 0).repeat(2, 1)) > 2.5


def test_the_kernel_distance_is_near_zero_only_for_like_features():
    like, reference = np.random.default_rng(0).normal(size=(2, 400, 16))
    assert abs(metrics.kernel_distance(like, reference)) < 0.02
    assert metrics.kernel_distance(like + 0.5, reference) > 0.3


@pytest.mark.slow
def test_real_frames_are_scored_and_shown(tmp_path):
    own = own_pairs(tmp_path / "pairs", 2)
    write_images(own / "photos", [scenery(128, 128, seed) for seed in (7, 8)])
    write_images(tmp_path / "frames", [scenery(400, 96, 5)])
    evaluation = PairEvaluation(Renderer(), PairSet.open(own), tmp_path / "frames")
    scores = evaluation.scores(small_judge(tmp_path / "resnet", "resnet"))
    values = {score.key: score.values for score in scores}
    assert values["distance"]["input"] == 100 > values["distance"]["model"]
    assert len(set(values["photo_distance"].values())) == 3
    assert values["flip"]["filter"] < values["flip"]["input"]
    assert len({len(line) for line in report.table(scores, "mine").splitlines()}) == 1
    sheet = np.asarray(report.contact_sheet(evaluation.pairs, evaluation.frames))
    assert np.array_equal(sheet[356 : 356 + 96, :320], scenery(400, 96, 5)[:, 40:360])
    with pytest.raises(RelumeError, match="no folder of pictures"):
        PairEvaluation(Renderer(), PairSet.open(own), tmp_path / "none")
