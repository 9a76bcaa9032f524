"""From clips to an upscaler that works, at a tiny size."""

import contextlib
import gzip
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from upscaling_support import JITTERS, psnr, view

import relume
from relume import RelumeError
from relume.backends.torch.device import using_threads
from relume.backends.torch.engine import TorchUpscalerEngine
from relume.backends.torch.upscaler_ops import PLAIN, bilinear, centres
from relume.cli.train import train as train_command
from relume.models.registry import as_upscaler
from relume.models.upscaler.layout import Layout
from relume.models.upscaler.model import stand_in
from relume.training import checkpoint
from relume.training.pairs import TRAIN
from relume.training.team import Team
from relume.training.upscaling import reels, run
from relume.training.upscaling.clips import GAME, STILL, VIDEO, Clip, ClipSet
from relume.training.upscaling.fused import FUSED
from relume.training.upscaling.parameters import Parameters
from relume.training.upscaling.recipe import LAYOUTS, RECIPES, UpscalerRecipe, load_recipe
from relume.training.upscaling.takes import cut_take

RECIPE = FIXTURES / "upscaler-recipe-v1.toml"


@pytest.fixture(autouse=True)
def one_thread():
    with using_threads(1):
        yield


def panning(kind=GAME, factor=2, frames=4, hdr=False):
    jitter = np.array(JITTERS[:frames], np.float32) * (kind == GAME)
    views = [view(40, 40, n, shift) for n, shift in enumerate(jitter)]
    colour, motion, depth = map(np.array, zip(*views, strict=True))
    target = np.array([view(40, 40, n, factor=factor)[0] for n in range(frames)])
    pictures = [
        (9 * p).astype("f2") if hdr else np.rint(255 * p).astype("u1") for p in (colour, target)
    ]
    guides = {GAME: (motion, depth), VIDEO: (motion,), STILL: ()}[kind]
    return Clip(kind, *pictures, jitter, *(guide.astype("f2") for guide in guides))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    source = {"name": "Waves", "licence": "CC0-1.0", "creators": ["Nobody"]}
    clips = ClipSet(tmp_path_factory.mktemp("clips"), {}, [source])
    clips.save()
    kinds = [panning(), panning(hdr=True), panning(VIDEO, 1.5), panning(STILL, frames=1)]
    for number, clip in enumerate(kinds):
        clips.write(TRAIN, str(number), clip)
    return clips


def test_clips_become_an_upscaler_that_learns_on(tmp_path, clips):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    options = {"device": "cpu", "threads": 1}
    train_command(clips.folder, output=first, recipe="tiny", steps=25, **options)
    logs = EventAccumulator(str(first.with_suffix(".logs"))).Reload()
    assert len(logs.Scalars("loss/error_dB")) == 25
    assert logs.Tags()["images"]
    train_command(clips.folder, output=second, start=str(first), steps=1, **options)
    assert as_upscaler(second).credits == "Waves (CC0-1.0), by Nobody"

    clip, scores = panning(), []
    for model in (Parameters(LAYOUTS["tiny"], None).export("untrained", ""), second):
        upscaler = relume.Upscaler(model, threads=1)
        guides = zip(clip.colour, clip.motion.astype("f4"), clip.jitter.tolist(), strict=True)
        outputs = [upscaler.upscale(c, motion=m, jitter=tuple(j)) for c, m, j in guides]
        scores.append(psnr(np.array(outputs) / 255, clip.target / 255))
    assert 28 < scores[0] < scores[1] - 0.5


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, clips, monkeypatch):
    monkeypatch.setattr(reels, "_REELS", 1)
    recipe = replace(load_recipe(str(RECIPE)), steps=15)
    options = {"team": Team(), "name": "", "logs": None, "state": tmp_path / "state"}
    unbroken = run.train([clips], recipe, resume=False, progress=lambda *_: None, **options)
    steps = []
    resumed = run.train(
        [clips], recipe, resume=True, progress=lambda n, _: steps.append(n), **options
    )
    assert (steps, resumed.digest()) == ([13, 14, 15], unbroken.digest())
    with pytest.raises(RelumeError, match="a run with seed 3"):
        run.train([clips], replace(recipe, seed=4), resume=True, progress=print, **options)


def test_a_stored_checkpoint_keeps_its_meaning(tmp_path):
    """Every number in it is 1/64, which lets it compress."""
    path, recipe = tmp_path / "run.checkpoint", load_recipe(str(RECIPE))
    path.write_bytes(gzip.decompress((FIXTURES / "upscaler-run-v3.checkpoint.gz").read_bytes()))
    checkpoint.check_recipe(path, recipe)
    resumed = run.Run(recipe, Team())
    assert checkpoint.restore(path, resumed.state, resumed.optimisers) == 96
    total = sum(np.abs(w).sum() for w in resumed.finish("", []).weights().values())
    assert total == pytest.approx(3304.92, rel=1e-4)


@pytest.mark.parametrize(("factor", "hdr"), [(2, False), (1.25, True)])
def test_the_native_operations_give_the_references_output_and_gradients(factor, hdr):
    recipe = replace(RECIPES["tiny"], batch=2, hdr=float(hdr))
    layout = Layout((32, 32, 64), (2, 1, 1), 2, residual=True)
    reel = reels.Reels({"": panning(factor=factor)}, recipe, Team()).at(0)
    results = []
    for operations in (PLAIN, FUSED):
        weights = {
            k: torch.tensor(w, requires_grad=True) for k, w in stand_in(layout).weights().items()
        }
        state = reel.state
        for odd, frame in enumerate(reel.frames[:2]):
            frame = frame._replace(
                depth=frame.colour[:, :1], motion=frame.motion * frame.colour[:, 1:]
            )
            output, state = run.upscale(
                layout, weights, frame, state, hdr=hdr, odd=bool(odd), operations=operations
            )
        output.square().sum().backward()
        results.append({"output": output.detach()} | {k: w.grad for k, w in weights.items()})
    assert sum(not want.any() for want in results[0].values()) <= 2  # scores past their limit
    for key, want in results[0].items():
        assert (results[1][key] - want).norm() <= 2e-3 * want.norm(), key


def test_a_model_grows_without_changing_its_picture():
    small = stand_in(LAYOUTS["tiny"])
    grown = Parameters(replace(small.layout, depth=3, table_mixer=True), small).export("", "")
    frame = panning().colour[0] / np.float32(255), None, None, (0.1, 0.2)
    pictures = [
        TorchUpscalerEngine(m).step(*frame, size=(60, 60), hdr=False, reset=False)
        for m in (small, grown)
    ]
    assert psnr(*pictures) > 80
    plain = stand_in(replace(small.layout, residual=False))
    head = Parameters(small.layout, plain).export("", "").tensors["head.bias"]
    assert np.array_equal(head.reshape(4, -1)[:, :17].ravel(), plain.tensors["head.bias"])
    with pytest.raises(RelumeError, match="no place for the start's"):
        Parameters(small.layout, grown)


def test_takes_keep_motion_and_jitter_true():
    """Through flips, pans and reversals. A few takes are given wrong motion on purpose."""
    clip, shifted, moved = panning(factor=1.5), [], []
    for seed in range(20):
        take = cut_take(np.random.default_rng(seed), clip, 32, 9, False)
        colour, target, motion = (torch.tensor(p.copy()).permute(0, 3, 1, 2) for p in take[:3])
        at = centres(32, 32, colour) - torch.tensor(take.jitter.copy())[..., None, None]
        for errors, got, want in (
            (shifted, bilinear(target, 1.5 * at), colour),
            (moved, bilinear(target[:-1], 1.5 * (at + motion)[1:]), colour[1:]),
        ):
            errors.append(float((got - want)[..., 4:-4, 4:-4].abs().mean()))
    assert max(shifted) < 0.01
    assert np.percentile(moved, 75) < 0.012


def test_what_stops_training_is_named(tmp_path, clips):
    for clip, changes, team, message in [
        (panning(), {"crop": 64}, Team(), "odd has frames of 40x40"),
        (panning(factor=1.1), {}, Team(), "odd has a factor of 1.1"),
        (panning(), {}, Team(size=3), "among 3 processes"),
    ]:
        with pytest.raises(RelumeError, match=message):
            reels.Reels({"odd": clip}, replace(RECIPES["tiny"], **changes), team)
    output = tmp_path / "m.safetensors"
    with pytest.raises(RelumeError, match="folders of one kind"):
        train_command(clips.folder, FIXTURES / "pairs-v2", output=output)
    with pytest.raises(RelumeError, match="not an upscaler"):
        train_command(clips.folder, output=output, start=str(FIXTURES / "model-v1.safetensors"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("still = 0.1", "Did you mean 'stills'"),
        ("crop = 48", "multiple of 32"),
        ("frames = 5", "divides 24"),
        ("video = 0.95", "more than 1"),
        ("layout = { depth = 2 }", "Invalid upscaler layout"),
    ],
)
def test_a_bad_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(RelumeError, match=f"r.toml.*{message}"):
        load_recipe(str(tmp_path / "r.toml"))


KEYS = ["base", "version", *(field.name for field in fields(UpscalerRecipe))]
VALUES = ["1", "-1", "32", "0.5", "nan", "true", '"tiny"', '""', "[1]", "{widths = 1}"]


@settings(max_examples=80)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3))
def test_any_table_gives_a_recipe_or_a_clear_error(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "upscaler-recipe.toml"
    path.write_text("".join(f"{key} = {value}\n" for key, value in table.items()))
    with contextlib.suppress(RelumeError):
        assert 0 <= load_recipe(str(path)).rate(0) <= 1
