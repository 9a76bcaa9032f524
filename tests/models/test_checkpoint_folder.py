"""The weights that the next default model goes on from."""

from pathlib import Path

import relume
from relume.training.config import RendererRecipe, load_recipe


def test_the_students_recipe_starts_from_it():
    path = Path(__file__).parents[2] / "checkpoints" / "student.toml"
    recipe = load_recipe(RendererRecipe, str(path))
    assert relume.load_model(recipe.start).layout == recipe.layout
