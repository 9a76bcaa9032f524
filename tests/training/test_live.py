"""Training on scenes that are traced as it goes, and the script for a bare GPU machine."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from furniture import VARIETY, small_pack
from support import relume_command, scenery, small_model
from training_support import TINY, own_pairs

import relume
from relume.backends.base import FrameInputs
from relume.backends.passes import NOISE, make_input
from relume.geometry import Size
from relume.models import store
from relume.training import passes, trainer
from relume.training.data import augment, live
from relume.training.data.live import LiveSampler
from relume.training.data.pair_sampler import PairSampler
from relume.training.data.pairs import PairSet, TrainingPairs
from relume.training.runtime import ProcessGroup
from relume.training.scenes.library import Library
from relume.training.tasks.renderer import RendererTask

RECIPE = replace(TINY, crop=16, guides=0.1)
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def planar(image):
    return torch.tensor(image).permute(2, 0, 1)


class Stills:
    """Pairs whose target is darker than their input."""

    def advance(self, pixels):
        pass

    def choose(self, rng):
        frame = planar(scenery(72, 64, int(rng.integers(4))))
        return torch.cat([frame, frame // 2, frame, frame[:2]])


@pytest.mark.parametrize("seed", range(12))
def test_pairs_are_framed_and_graded_as_those_from_folders(seed):
    rng, frame = np.random.default_rng(seed), scenery(72, 64, seed)
    framing, grade = augment.Framing.choose(rng, frame, 40), augment.Grade.choose(rng)
    grade = replace(grade, sharpening=0.8 * (seed % 2))
    want = framing.apply({"input": frame, "normal": frame})
    got = live.framed(torch.cat([planar(frame)] * 3), framing)
    shrunk = framing.window[0].stop - framing.window[0].start > 40  # by another filter
    for name, channels in (("input", live.INPUT), ("normal", live.NORMAL)):
        assert (got[channels] - planar(want[name])).abs().mean() < (0.02 if shrunk else 1e-4)
    before, after = want["input"], grade.apply(want["input"])
    np.testing.assert_allclose(live.graded(planar(before), grade), planar(after), atol=1e-3)
    sliders = [(0.2, 0.9), (1.0, 0.0), (0.5, 0.5)][seed % 3]
    got = live.with_sliders(planar(before), planar(after), *sliders)
    np.testing.assert_allclose(
        got, planar(augment.with_sliders(before, after, *sliders)), atol=1e-4
    )


def test_the_input_is_the_renderers_but_for_its_noise():
    colour = scenery(64, 64, 0) / np.float32(255)
    want = make_input(FrameInputs(colour, None, None, None, 0.25, 0.75), Size(64, 64))
    sliders = torch.tensor([0.25, 0.75])
    (got,) = passes.make_input(torch.tensor(colour)[None], sliders, torch.Generator())
    np.testing.assert_array_equal(got[..., NOISE.stop :], want[..., NOISE.stop :])
    assert float(got[..., NOISE].std()) == pytest.approx(want[..., NOISE].std(), 0.05)


def test_batches_have_the_keys_and_shapes_of_those_from_folders(tmp_path):
    recipe = replace(RECIPE, large_batch=1)
    data = TrainingPairs([PairSet.open(own_pairs(tmp_path))], 32, photos=False)
    samplers = (
        PairSampler(data, recipe, ProcessGroup()),
        LiveSampler(Stills(), recipe, ProcessGroup()),
    )

    def described(sampler, step):
        frames, previous = sampler.batch(step)
        arrays = [{k: np.asarray(v) for k, v in crops.items()} for crops in frames]
        return [{k: (v.shape, v.dtype) for k, v in c.items()} for c in arrays], tuple(
            previous.shape
        )

    for step in range(12):
        assert described(samplers[0], step) == described(samplers[1], step)


def test_motion_leads_into_the_last_steps_images(monkeypatch):
    monkeypatch.setattr(live, "perturbed_motion", lambda _, true: true)
    sampler, pans = LiveSampler(Stills(), replace(RECIPE, batch=8, frames=1), ProcessGroup()), 0
    for step in range(12):
        (crops,), previous = sampler.batch(step)
        moved, inside = passes.reproject(previous, crops["motion"])
        known = inside * crops["trust"]
        assert ((moved[..., 3:] - crops["target"]) * known).abs().max() < 1e-4
        pans += int((known * crops["motion"]).flatten(1).any(1).sum())
        sampler.remember(torch.cat([crops["colour"], crops["target"]], -1))
    assert pans > 5


def test_a_teachers_image_is_averaged_with_the_target(tmp_path):
    model = small_model()
    path = tmp_path / "teacher.safetensors"
    store.save(model, path)
    tensors = {k: 0 * t if k.endswith(".head") else t for k, t in model.tensors.items()}
    store.save(replace(model, tensors=tensors), path)  # which hands its input on
    recipes = RECIPE, replace(RECIPE, teacher=str(path))
    plain, taught = (
        LiveSampler(Stills(), recipe, ProcessGroup()).batch(0)[0][0] for recipe in recipes
    )
    edits = [crops["target"] - crops["colour"] for crops in (plain, taught)]
    assert edits[0].abs().mean() > 0.05
    torch.testing.assert_close(edits[1], edits[0] / 2, atol=1 / 255, rtol=0)


def test_making_a_batch_reads_nothing_back():
    """On the meta device, any reading of a value is an error."""

    class Empty(Stills):
        def choose(self, rng):
            return super().choose(rng).to("meta")

    sampler = LiveSampler(Empty(), replace(RECIPE, batch=8), ProcessGroup())
    sampler._group, sampler._random = ProcessGroup(device=torch.device("meta")), torch.Generator()
    for step in range(4):
        sampler.remember(sampler.batch(step)[1])
    assert all(sample.previous.is_meta for sample in sampler._samples)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return small_pack(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def library(pack):
    return Library.open(pack, variety=VARIETY)


@pytest.mark.slow
def test_the_ring_keeps_the_newest_pairs_and_a_resumed_run_gets_others(library, monkeypatch):
    width, height = live.frame_size(RECIPE)
    monkeypatch.setattr(live, "_HOST_BYTES", 8 * 11 * width * height)

    def held(pairs):
        rng = np.random.default_rng(0)
        return {pairs.choose(rng).numpy().tobytes() for _ in range(99)}

    with contextlib.closing(live.LivePairs(library, RECIPE, ProcessGroup(), 0)) as pairs:
        pairs.advance(8 * live._REUSE * width * height)
        early = held(pairs)
        pairs.advance(0)
        late = held(pairs)
    with contextlib.closing(live.LivePairs(library, RECIPE, ProcessGroup(), 50)) as resumed:
        resumed.advance(0)
        assert not held(resumed) & (early | late)
    assert (len(early), pairs.traced, len(late), len(early & late)) == (4, 12, 8, 0)


@pytest.mark.slow
def test_with_no_folder_the_command_traces_its_scenes_and_credits_them(tmp_path, pack, library):
    recipe = tmp_path / "r.toml"
    recipe.write_text('base = "tiny"\ncrop = 16\nlarge_batch = 0\nbatch = 2')
    options = ["--recipe", recipe, "--assets", pack, "--variety", VARIETY, "--eager", "--threads=1"]
    output = tmp_path / "mine.safetensors"
    run = relume_command("train", "-o", output, "--steps=3", "--minutes=10", *options)
    assert (run.returncode, "traced on the CPU" in run.stderr) == (0, True), run.stderr
    model = relume.load_model(output)
    assert model.credits.splitlines() == library.credits != []
    assert abs(model.tensors["blocks.3.head"]).max() > 0


def test_options_for_tracing_are_refused_beside_a_folder(tmp_path):
    run = relume_command("train", tmp_path, "-o", tmp_path / "m.safetensors", "--variety=0.5")
    assert (run.returncode, "leave out the folders" in run.stderr) == (2, True)


def test_traced_scenes_have_no_photographs_for_a_critic(tmp_path, library):
    recipe, group = replace(RECIPE, adversarial=1), ProcessGroup()
    with pytest.raises(relume.RelumeError, match="set adversarial to 0"):
        trainer.train(RendererTask, library, recipe, group=group, name="", state=tmp_path)


@pytest.mark.slow
def test_the_gpu_script_imports_without_compiled_modules_or_media_libraries():
    pytest.importorskip("triton", reason="Triton has wheels only for Linux")
    program = f"import sys; sys.path[:0] = [{str(BENCHMARKS)!r}]; import gpu, bare_machine"
    program += "; import gpu_engine, gpu_training"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert run.returncode == 0, run.stderr.decode()[-2000:]
