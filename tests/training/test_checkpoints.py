"""Runs that Relume 0.1 began go on, whatever has become of its named recipes and models."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import FIXTURES, SMALL, small_model
from training_support import TINY, own_pairs, train

import relume
from relume.models import store
from relume.models.registry import RETIRED
from relume.models.renderer.layout import Layout
from relume.training import checkpoint, config
from relume.training.config import (
    LAYOUTS,
    RECIPES,
    UPSCALER_RECIPES,
    RendererRecipe,
    UpscalerRecipe,
)
from relume.training.runtime import ProcessGroup
from relume.training.tasks.renderer import RendererTask
from relume.training.tasks.upscaler import UpscalerTask
from relume.training.trainer import Trainer

# What its checkpoints hold for each named recipe.
RELEASED = json.loads((FIXTURES / "run-v6-recipes.json").read_text())


@pytest.fixture
def begun(tmp_path):
    def write(name, **changes):
        """Returns a checkpoint without tensors, and its recipe."""
        settings = RELEASED[name] | changes
        metadata = {"format": "relume-checkpoint", "version": "6", "recipe": json.dumps(settings)}
        safetensors.torch.save_file({"none": torch.zeros(1)}, tmp_path / "state", metadata)
        layout = settings["layout"] and Layout.from_dict(settings["layout"])
        return tmp_path / "state", RendererRecipe(**settings | {"layout": layout})

    return write


@pytest.fixture
def later_recipes(monkeypatch):
    for name in ("default", "fast"):
        monkeypatch.setitem(LAYOUTS, name, SMALL)
    changes = {"steps": 77, "batch": 5, "light": 0.7, "teacher": None}
    for name, recipe in list(RECIPES.items()):
        monkeypatch.setitem(RECIPES, name, replace(recipe, layout=LAYOUTS.get(name), **changes))


def trainer_of(task, recipe):
    group = ProcessGroup()
    return Trainer(task([], recipe, group, compiled=False), recipe, group)


def assert_resumes(path, task, wanted, steps, kept):
    """`kept` has 32 evenly spaced values of each tensor that Relume 0.1 exported from that run."""
    trainer = trainer_of(task, checkpoint.resumed_recipe(path, wanted))
    assert trainer.restore(path) == steps
    again = path.with_name("again")
    trainer.save(again, steps)
    stored, saved = map(safetensors.torch.load_file, (path, again))
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)  # the optimizers' state too
    tensors, kept = trainer.export("").tensors, safetensors.numpy.load_file(FIXTURES / kept)
    assert tensors.keys() == kept.keys()
    for key, tensor in tensors.items():
        some = tensor.ravel()[np.linspace(0, tensor.size - 1, 32).astype(int)]
        np.testing.assert_allclose(some, kept[key], rtol=1e-5, atol=1e-5, err_msg=key)


def test_a_renderers_stored_checkpoint_gives_the_kept_weights(tmp_path):
    path = Path(shutil.copy(FIXTURES / "run-v6.checkpoint", tmp_path))
    changes = {"steps": 50, "batch": 2, "large_batch": 0, "average": 0.9, "lamps": 0.5}
    recipe = replace(RECIPES["tiny"], **changes, light=1.0, sizes=0.5, traced=0.1)
    assert_resumes(path, RendererTask, recipe, 50, "run-v6-weights.safetensors")


@pytest.fixture
def upscaler_run(tmp_path):
    """Each of its tensors repeats seven numbers of its own, which lets it compress."""
    packed = (FIXTURES / "upscaler-run-v6.checkpoint.gz").read_bytes()
    (tmp_path / "run.checkpoint").write_bytes(gzip.decompress(packed))
    return tmp_path / "run.checkpoint"


def test_an_upscalers_stored_checkpoint_gives_the_kept_weights(upscaler_run):
    recipe = config.load_recipe(UpscalerRecipe, str(FIXTURES / "upscaler-recipe-v1.toml"))
    assert_resumes(upscaler_run, UpscalerTask, recipe, 96, "upscaler-run-v6-weights.safetensors")


def test_an_upscalers_run_keeps_its_recipe_too(upscaler_run):
    stored = checkpoint.stored_recipe(upscaler_run, UpscalerRecipe)
    assert (
        checkpoint.resumed_recipe(upscaler_run, replace(UPSCALER_RECIPES["tiny"], seed=3)) == stored
    )


@pytest.mark.parametrize("version", ["5", "7"])
def test_another_version_is_refused(tmp_path, version):
    metadata = {"format": "relume-checkpoint", "version": version}
    safetensors.torch.save_file({"none": torch.zeros(1)}, tmp_path / "state", metadata)
    with pytest.raises(relume.RelumeError, match="no checkpoint of version 6"):
        checkpoint.restore(tmp_path / "state", {}, [])


def test_a_stored_recipe_is_checked_as_a_file_is(begun):
    checkpoint.validate_recipe(begun("default")[0], RendererRecipe)
    with pytest.raises(relume.RelumeError, match="damaged recipe"):
        checkpoint.validate_recipe(begun("default", batch=0)[0], RendererRecipe)


@pytest.mark.parametrize("name", RELEASED)
def test_a_named_recipe_means_what_it_meant(begun, later_recipes, name):
    path, stored = begun(name)
    assert checkpoint.resumed_recipe(path, RECIPES[name]) == stored
    assert checkpoint.resumed_recipe(path, replace(RECIPES[name], steps=9)) == replace(
        stored, steps=9
    )
    for key, value in [("seed", 1), ("batch", 3), ("start", "fast")]:
        with pytest.raises(relume.RelumeError, match=f"a run with {key} [^,]*$|with {key} "):
            checkpoint.resumed_recipe(path, replace(RECIPES[name], **{key: value}))


def test_another_named_recipe_is_set_aside_with_a_warning(begun, caplog):
    path, stored = begun("default")
    assert checkpoint.resumed_recipe(path, RECIPES["tiny"]) == stored
    assert "goes on with the recipe that it began with" in caplog.text


def test_a_file_that_builds_on_names_means_what_it_meant(tmp_path, begun, later_recipes):
    path, stored = begun("tune", layout=RELEASED["fast"]["layout"], batch=5, crop=64)
    wanted = config.from_toml(
        RendererRecipe, 'base = "tune"\nlayout = "fast"\nbatch = 5\ncrop = 64', tmp_path
    )
    assert checkpoint.resumed_recipe(path, wanted) == stored


def test_a_copy_of_a_retired_model_stands_for_its_name(tmp_path, monkeypatch, begun):
    path, stored = begun("fast", teacher="default-3")
    store.save(small_model(), tmp_path / "copy.safetensors")
    wanted = replace(RECIPES["fast"], teacher=str(tmp_path / "copy.safetensors"))
    with pytest.raises(relume.RelumeError, match="with teacher default-3"):
        checkpoint.resumed_recipe(path, wanted)
    monkeypatch.setitem(RETIRED, "default-3", relume.load_model(wanted.teacher).digest())
    assert checkpoint.resumed_recipe(path, wanted) == replace(stored, teacher=wanted.teacher)


def test_a_run_from_a_retired_model_goes_on_without_its_file(tmp_path):
    pairs, state = own_pairs(tmp_path / "pairs"), tmp_path / "state"
    recipe = replace(TINY, layout=None, start="glow", steps=1, batch=1, frames=1)
    with pytest.raises(relume.RelumeError, match="no longer ships glow-1"):
        train(pairs, state, recipe)
    run = trainer_of(RendererTask, replace(recipe, start="default-4"))
    for tensor in run.state.values():
        tensor.data.mul_(0.5)
    checkpoint.save(state, replace(recipe, start="glow-1"), 1, run.state, [])
    assert train(pairs, state, recipe, resume=True).digest() == run.export("").digest()
    resumed = checkpoint.resumed_recipe(state, recipe)
    checkpoint.save(state, resumed, 1, {}, [])
    assert checkpoint.resumed_recipe(state, recipe) == resumed
