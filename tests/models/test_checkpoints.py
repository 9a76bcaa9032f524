"""Runs that Relume 0.1 began go on, whatever has become of its named recipes and models."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from support import FIXTURES, SMALL, small_model
from training_support import TINY, own_pairs, train

import relume
from relume.models import store
from relume.models.registry import RETIRED
from relume.models.renderer.layout import Layout
from relume.training import checkpoint
from relume.training.recipe import LAYOUTS, RECIPES, Recipe
from relume.training.recipe_file import from_toml
from relume.training.run import Run
from relume.training.team import Team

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
        return tmp_path / "state", Recipe(**settings | {"layout": layout})

    return write


@pytest.fixture
def later_recipes(monkeypatch):
    for name in ("default", "fast"):
        monkeypatch.setitem(LAYOUTS, name, SMALL)
    changes = {"steps": 77, "batch": 5, "light": 0.7, "teacher": None}
    for name, recipe in list(RECIPES.items()):
        monkeypatch.setitem(RECIPES, name, replace(recipe, layout=LAYOUTS.get(name), **changes))


def test_a_stored_checkpoint_still_resumes():
    path, changes = FIXTURES / "run-v6.checkpoint", {"steps": 50, "batch": 2, "large_batch": 0}
    changes |= {"average": 0.9, "lamps": 0.5, "light": 1.0, "sizes": 0.5, "traced": 0.1}
    recipe = checkpoint.recipe_of(path, replace(RECIPES["tiny"], **changes))
    run = Run(recipe, Team(), compiled=False)
    assert checkpoint.restore(path, run.state, run.optimisers) == 50
    assert all(state for optimiser in run.optimisers for state in optimiser.state.values())
    assert abs(run.finish("", []).tensors["blocks.3.head"]).max() > 0.01


@pytest.mark.parametrize("name", RELEASED)
def test_a_named_recipe_means_what_it_meant(begun, later_recipes, name):
    path, stored = begun(name)
    assert checkpoint.recipe_of(path, RECIPES[name]) == stored
    assert checkpoint.recipe_of(path, replace(RECIPES[name], steps=9)) == replace(stored, steps=9)
    for key, value in [("seed", 1), ("batch", 3), ("start", "fast")]:
        with pytest.raises(relume.RelumeError, match=f"a run with {key} [^,]*$|with {key} "):
            checkpoint.recipe_of(path, replace(RECIPES[name], **{key: value}))


def test_another_named_recipe_is_set_aside_with_a_warning(begun, caplog):
    path, stored = begun("default")
    assert checkpoint.recipe_of(path, RECIPES["tiny"]) == stored
    assert "goes on with the recipe that it began with" in caplog.text


def test_a_file_that_builds_on_names_means_what_it_meant(tmp_path, begun, later_recipes):
    path, stored = begun("tune", layout=RELEASED["fast"]["layout"], batch=5, crop=64)
    wanted = from_toml('base = "tune"\nlayout = "fast"\nbatch = 5\ncrop = 64', tmp_path)
    assert checkpoint.recipe_of(path, wanted) == stored


def test_a_copy_of_a_retired_model_stands_for_its_name(tmp_path, monkeypatch, begun):
    path, stored = begun("fast", teacher="default-3")
    store.save(small_model(), tmp_path / "copy.safetensors")
    wanted = replace(RECIPES["fast"], teacher=str(tmp_path / "copy.safetensors"))
    with pytest.raises(relume.RelumeError, match="with teacher default-3"):
        checkpoint.recipe_of(path, wanted)
    monkeypatch.setitem(RETIRED, "default-3", relume.load_model(wanted.teacher).digest())
    assert checkpoint.recipe_of(path, wanted) == replace(stored, teacher=wanted.teacher)


def test_a_run_from_a_retired_model_goes_on_without_its_file(tmp_path):
    pairs, state = own_pairs(tmp_path / "pairs"), tmp_path / "state"
    recipe = replace(TINY, layout=None, start="glow", steps=1, batch=1, frames=1)
    with pytest.raises(relume.RelumeError, match="no longer ships glow-1"):
        train(pairs, state, recipe)
    run = Run(replace(recipe, start="default-4"), Team(), compiled=False)
    for tensor in run.state.values():
        tensor.data.mul_(0.5)
    checkpoint.save(state, replace(recipe, start="glow-1"), 1, run.state, [])
    assert train(pairs, state, recipe, resume=True).digest() == run.finish("", []).digest()
    checkpoint.save(state, resumed := checkpoint.recipe_of(state, recipe), 1, {}, [])
    assert checkpoint.recipe_of(state, recipe) == resumed
