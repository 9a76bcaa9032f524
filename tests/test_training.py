"""From `relume pairs` to a model that renders, at a tiny size."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from furniture import write_library
from support import FIXTURES, relative_rms, relume_command, scenery

import relume
from relume.engines.base import FrameInputs
from relume.frame.reference import Pixels
from relume.training import checkpoint, evaluate, loop, losses, parameters
from relume.training.pairs import HELD_OUT, TRAIN, PairSet
from relume.training.recipe import RECIPES, Recipe
from relume.training.team import Team

TINY = replace(RECIPES["tiny"], steps=60, batch=4, large_batch=1)


def make_pairs(folder, assets, *extra):
    return relume_command(
        "pairs", "-o", folder, "--assets", assets, "--size", 96, "--views", 3, *extra
    )


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return write_library(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, assets):
    folder = tmp_path_factory.mktemp("pairs")
    run = make_pairs(folder, assets, "--scenes", 6)
    assert run.returncode == 0, run.stderr
    return PairSet.open(folder)


def train(pairs, state, *, resume=False, progress=lambda *_: None, recipe=TINY):
    options = {"team": Team(), "name": "test", "compiled": False}
    return loop.train(pairs, recipe, state=state, resume=resume, progress=progress, **options)


def test_pairs_differ_visibly_and_credit_their_sources(pairs):
    assert (len(pairs.names(TRAIN)), len(pairs.names(HELD_OUT))) == (15, 3)
    distances = [evaluate.psnr(*np.divide(pairs.read(TRAIN, n), 255)) for n in pairs.names(TRAIN)]
    assert 18 < np.mean(distances) < 34
    assert [(s["licence"], s["creators"]) for s in pairs.sources] == [("CC0-1.0", ["Relume"])]


def test_pairs_resume_with_the_same_pictures_and_never_mix(tmp_path, pairs, assets):
    copy = PairSet.open(shutil.copytree(pairs.folder, tmp_path / "copy"))
    (copy.folder / "train" / "target" / "00002-01.png").unlink()
    assert make_pairs(copy.folder, assets, "--scenes", 3, "--threads", 1).returncode == 0
    assert np.array_equal(copy.read(TRAIN, "00002-01"), pairs.read(TRAIN, "00002-01"))
    run = make_pairs(copy.folder, assets, "--seed", 1)
    assert run.returncode == 2
    assert "other settings" in run.stderr


def test_missing_furniture_is_explained(tmp_path):
    run = make_pairs(tmp_path / "pairs", tmp_path)
    assert run.returncode == 2
    assert "sweethome3d-furniture" in run.stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_a_trained_model_beats_its_input(tmp_path, pairs, processes):
    model = tmp_path / "mine.safetensors"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        "-m",
        "relume",
        "train",
        pairs.folder,
        "-o",
        model,
        "--recipe=tiny",
        "--steps=200",
        "--eager",
    ]
    subprocess.run([sys.executable, *torchrun * (processes - 1), *command], check=True)
    assert list(tmp_path.iterdir()) == [model]
    assert "CC0-1.0" in relume.load_model(model).credits
    report = json.loads(relume_command("eval", pairs.folder, "--model", model, "--json").stdout)
    assert (report["model"], report["pairs"]) == ("mine", 3)
    assert report["psnr"]["model"] > report["psnr"]["input"] + 0.1


def test_what_stops_training_is_named_before_it_starts(tmp_path, pairs):
    (tmp_path / "begun.checkpoint").touch()
    for folder, name, cause in [
        (tmp_path, "m", "no readable pairs.json"),
        (pairs.folder, "begun", "--resume"),
        (pairs.folder, "m", "--eager"),
    ]:
        output = tmp_path / f"{name}.safetensors"
        run = relume_command("train", folder, "-o", output, env={"PATH": str(tmp_path)})
        assert (run.returncode, cause in run.stderr) == (2, True), run.stderr


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, pairs):
    whole = train(pairs, tmp_path / "state")  # leaves the checkpoint of step 50
    steps = []
    resumed = train(pairs, tmp_path / "state", resume=True, progress=lambda n, _: steps.append(n))
    assert steps == list(range(51, 61))
    assert all(np.array_equal(resumed.tensors[key], value) for key, value in whole.tensors.items())
    with pytest.raises(relume.RelumeError, match="from a run with seed 0"):
        train(pairs, tmp_path / "state", resume=True, recipe=replace(TINY, seed=1))


def test_version_1_pairs_and_checkpoints_still_open():
    frame, target = PairSet.open(FIXTURES / "pairs-v1").read(TRAIN, "00001-00")
    assert frame.shape == target.shape == (32, 32, 3)
    model = relume.load_model(FIXTURES / "model-v1.safetensors")  # exported at the checkpoint
    recipe = Recipe(model.layout, steps=50, crop=32)
    network = parameters.fresh_network(model.layout)
    optimisers = loop.make_optimisers(network)
    assert checkpoint.restore(FIXTURES / "run-v1.checkpoint", recipe, network, optimisers) == 50
    restored = parameters.export(network, model.layout, "", 0, "")
    assert all(relative_rms(restored.tensors[k], v) < 1e-5 for k, v in model.tensors.items())
    assert all(state for optimiser in optimisers for state in optimiser.state.values())


def test_training_blends_as_the_renderer_does():
    colour, history, noise = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)
    head = np.random.default_rng(1).normal(size=(8, 8, 4)).astype(np.float32)
    want = Pixels(None).blend_history(FrameInputs(colour, history, noise[..., 0]), head, 0.75)
    got = losses.picture(*map(torch.tensor, (head, colour, history, 0.75 * noise[..., :1])))
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_the_baseline_finds_a_tone_curve():
    frames = [scenery(64, 64, seed) / np.float32(255) for seed in range(3)]
    assert min(evaluate.best_filter_scores([(frame, frame**1.3) for frame in frames])) > 55
