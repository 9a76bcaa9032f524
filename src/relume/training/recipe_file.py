"""Finding a recipe by name, or reading it from a TOML file."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from relume.config_files import nearest, read_text
from relume.errors import RelumeError
from relume.models.renderer.layout import Layout
from relume.training.recipe import LAYOUTS, RECIPES, Recipe

T = TypeVar("T")
U = TypeVar("U")

_VERSION = 1


def _named(name: object, choices: dict[str, T], kind: str) -> T:
    if (word := str(name).lower()) not in choices:
        raise RelumeError(f"There is no {kind} {name!r:.60}. {nearest(word, choices, kind + 's')}")
    return choices[word]


def read_table(
    text: str,
    folder: Path,
    recipes: dict[str, T],
    layouts: dict[str, U],
    read_layout: Callable[[Any], U],
) -> tuple[T, dict[str, Any]]:
    """The recipe that a file builds on, and what it changes. Paths in it start at `folder`."""
    keys = ["version", "base", *vars(recipes["default"])]
    try:
        written = tomllib.loads(re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " "))
        repr(written)  # a number that is too long to show in a message fails here
    except (ValueError, RecursionError) as error:
        raise RelumeError(f"It is not TOML: {error}. Write lines such as steps = 1000.") from error
    if not written:
        raise RelumeError("It sets nothing. Write lines such as steps = 1000.")
    table: dict[str, Any] = {}
    for key, value in written.items():
        if (name := _named(key.replace("-", "_"), {k: k for k in keys}, "key")) in table:
            raise RelumeError(f"It sets {name} twice. Remove one of the lines.")
        table[name] = value
    if (version := table.pop("version", _VERSION)) != _VERSION:
        raise RelumeError(f"Its version is {version!r:.40}, not {_VERSION}. Upgrade Relume.")
    base = _named(table.pop("base", "tune" if "start" in table else "default"), recipes, "recipe")
    if isinstance(layout := table.get("layout"), dict):
        table["layout"] = read_layout(layout)
    elif layout is not None:
        table["layout"] = _named(layout, layouts, "layout")
    for key in ("start", "teacher", "feature_model"):
        if isinstance(path := table.get(key), str) and path and os.path.exists(folder / path):  # noqa: PTH110
            table[key] = str((folder / path).resolve())
    return base, table


def from_toml(text: str, folder: Path) -> Recipe:
    base, table = read_table(text, folder, RECIPES, LAYOUTS, Layout.from_dict)
    return dataclasses.replace(base, **table)


def find_recipe(source: str, recipes: dict[str, T], parse: Callable[[str, Path], T]) -> T:
    if source in recipes or not os.path.isfile(source):  # noqa: PTH113  (pathlib raises on long names)
        return _named(source, recipes, "recipe")
    try:
        return parse(read_text(Path(source)), Path(source).parent)
    except RelumeError as error:
        raise RelumeError(f"Cannot use the recipe {source}. {error}") from error


def load_recipe(source: str) -> Recipe:
    return find_recipe(source, RECIPES, from_toml)
