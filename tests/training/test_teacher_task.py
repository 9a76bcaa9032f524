"""`relume teach`, with a tiny random DINOv2."""

import contextlib

import numpy as np
import pytest
import torch
from support import FIXTURES, relume_command, scenery
from training_support import brighter, own_pairs, small_judge, write_images

from relume import RelumeError
from relume.backends.torch.still import StillNetwork, edit_of, solid_of
from relume.models.still.model import UNIT
from relume.training.config import TeacherRecipe
from relume.training.data.dataset import HELD_OUT, TRAIN
from relume.training.data.pairs import PairSet, TrainingPairs
from relume.training.tasks import teacher as distillation


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    for name, value in {"_CROP": UNIT, "_BATCH": 2, "_PHOTO_SHARE": 2}.items():
        monkeypatch.setattr(distillation, name, value)
    monkeypatch.setattr(distillation.TeacherTask, "checkpoint_every", 4)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return small_judge(tmp_path_factory.mktemp("dino"), "dinov2")


def teach(pairs, folder, source, gain=2.0, report=lambda *_: None):
    """A gain of 2 leaves added light as the teacher draws it."""

    def progress(label):
        return contextlib.nullcontext(lambda done, _: report(label, done))

    options = {"gain": gain, "device": torch.device("cpu"), "progress": progress}
    distillation.distil(PairSet.open(pairs), folder, source, **options)
    return PairSet.open(folder)


def edit(pairs, name, split=TRAIN):
    return pairs.layer(split, "target", name) - pairs.layer(split, "input", name).astype(float)


@pytest.mark.slow
def test_a_teacher_learns_the_edit_and_draws_it_on_any_frame(tmp_path, backbone):
    pairs = own_pairs(tmp_path / "pairs")
    (pairs / "credits.txt").write_text("My shots (CC0-1.0)\n")
    write_images(pairs / "photos", [scenery(64, 64, seed) for seed in (7, 8)])
    taught = teach(pairs, tmp_path / "taught", TeacherRecipe(steps=60, backbone=backbone))
    given = PairSet.open(pairs)
    wanted = edit(given, "shot 00")
    assert np.std(edit(taught, "shot 00") - wanted) < 0.5 * np.sqrt(np.mean(wanted**2))
    assert np.array_equal(edit(taught, "shot 05", HELD_OUT), edit(given, "shot 05", HELD_OUT))
    entries = TrainingPairs([taught], 32, photos=False).entries
    assert len(entries) == 5 + 2  # and two of the photograph
    assert not (taught.folder / "features").exists()

    frame = scenery(150, 70, 9)
    write_images(tmp_path / "mine" / "input", [frame])
    teacher, output = taught.folder / "teacher.safetensors", tmp_path / "out"
    run = relume_command("teach", tmp_path / "mine", "-o", output, "--teacher", teacher, "--gain=4")
    assert run.returncode == 0, run.stderr
    gain = edit(PairSet.open(output), "shot 00").mean() / (brighter(frame) - frame).mean()
    assert gain == pytest.approx(2, abs=0.5)
    assert PairSet.open(output).credits == ["My shots (CC0-1.0)"]


@pytest.mark.slow
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, backbone):
    pairs, recipe = own_pairs(tmp_path / "pairs", 3), TeacherRecipe(steps=6, backbone=backbone)
    whole, seen = teach(pairs, tmp_path / "whole", recipe), []

    def interrupt(*at):
        if at == ("Steps", 5):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        teach(pairs, tmp_path / "broken", recipe, report=interrupt)
    with pytest.raises(RelumeError, match="other options"):
        teach(pairs, tmp_path / "broken", recipe, gain=3.0)
    resumed = teach(pairs, tmp_path / "broken", recipe, report=lambda *at: seen.append(at))
    assert [done for label, done in seen if label == "Steps"] == [5, 6]
    files = (s.folder / "teacher.safetensors" for s in (whole, resumed))
    assert len({file.read_bytes() for file in files}) == 1


@pytest.mark.slow
def test_the_given_pairs_are_never_written_over(tmp_path, backbone):
    pairs = own_pairs(tmp_path, 2)
    with pytest.raises(RelumeError, match="holds other pairs"):
        teach(pairs, pairs, TeacherRecipe(steps=1, backbone=backbone))


@pytest.mark.slow
def test_the_sky_and_the_hud_keep_their_traced_targets(backbone):
    teacher = StillNetwork(backbone, "")
    torch.nn.init.ones_(teacher.head.out.bias)
    frame = np.minimum(scenery(64, 64), 190)  # too dim to glow
    normal, hud = np.full_like(frame, 128), np.zeros_like(frame)
    normal[16:, :, 1], hud[48:] = 0, 200
    layers = {"input": frame, "target": frame, "normal": normal, "hud": hud}
    change = distillation._taught(teacher, layers, None, 2.0) - frame.astype(int)
    assert abs(change[:16]).max() <= 1
    assert not change[48:].any()
    assert change[16:48].mean() > 10


@pytest.mark.slow
def test_a_lamp_lights_the_taught_target_but_a_bright_sky_does_not(backbone):
    teacher, frame = StillNetwork(backbone, ""), np.full((96, 96, 3), 40, np.uint8)
    frame[:16], hud = 255, np.zeros_like(frame)
    hud[16:24] = 255
    normal = np.full_like(frame, 128)
    normal[16:, :, 1] = 0
    layers = {"input": frame, "target": frame, "normal": normal, "hud": hud}
    assert np.array_equal(distillation._taught(teacher, layers, None, 2.0), frame)
    normal[:16, :, 1] = 0  # which makes it a surface
    change = distillation._taught(teacher, layers, None, 2.0) - frame.astype(int)
    assert not change[:24].any()
    assert change[24:32].mean() > 5


@pytest.mark.slow
def test_a_teacher_learns_what_is_solid_and_stores_a_gain_of_its_own(tmp_path, backbone):
    frame, normal = scenery(96, 96), np.full((96, 96, 3), 128, np.uint8)
    frame[:40], normal[40:, :, 1] = (90, 140, 250), 0
    for layer, image in {"input": frame, "target": frame, "normal": normal}.items():
        write_images(tmp_path / "pairs" / layer, [image])
    teach(tmp_path / "pairs", tmp_path / "taught", TeacherRecipe(steps=30, backbone=backbone), 1.3)
    teacher = distillation._load(tmp_path / "taught" / "teacher.safetensors")
    colour = distillation._tensor(frame)
    solid = solid_of(teacher.coefficients(colour, teacher.backbone(colour)), colour)[0, 0]
    assert solid[:32].mean() < 0.3 < 0.7 < solid[48:].mean()
    assert teacher.gain == 2.2


def test_the_edit_steps_at_the_images_edge_and_not_at_the_coefficients():
    colour, coefficients = torch.full((1, 3, 32, 32), 0.2), torch.zeros(1, 9, 8, 8)
    colour[..., 14:], coefficients[:, 3:6] = 0.6, 1
    steps = (edit_of(coefficients, colour) / colour)[0, 0, 16].diff().abs()
    assert steps.argmax() == 13


def test_another_kind_of_model_is_no_teacher(tmp_path):
    with pytest.raises(RelumeError, match="not a model for stills"):
        teach(FIXTURES / "pairs-v2", tmp_path, FIXTURES / "model-v1.safetensors")


def test_relief_comes_from_the_traced_target_and_broad_light_does_not(backbone):
    frame, normal = np.full((64, 64, 3), 100, np.uint8), np.zeros((64, 64, 3), np.uint8)
    grooves = np.where(np.arange(64) % 2, 10, -10)[:, None]
    layers = {"input": frame, "target": (frame + 30 + grooves).astype(np.uint8), "normal": normal}
    change = distillation._taught(StillNetwork(backbone, ""), layers, None, 2.0) - frame.astype(int)
    assert abs(change - grooves).max() <= 1
