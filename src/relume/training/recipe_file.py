"""Finding a recipe by name, or reading it from a TOML file."""

import dataclasses
import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from relume.errors import RelumeError
from relume.network.layout import Layout
from relume.training.recipe import LAYOUTS, RECIPES, Recipe
from relume.typed import nearest, read_text

T = TypeVar("T")

_VERSION = 1
_KEYS = ["version", "base", *(field.name for field in dataclasses.fields(Recipe))]


def _named(name: object, choices: dict[str, T], kind: str) -> T:
    if (word := str(name).lower()) not in choices:
        raise RelumeError(f"There is no {kind} {name!r:.60}. {nearest(word, choices, kind + 's')}")
    return choices[word]


def from_toml(text: str, folder: Path) -> Recipe:
    """Paths in it start at `folder`."""
    try:
        written = tomllib.loads(re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " "))
        repr(written)  # a number that is too long to show in a message fails here
    except (ValueError, RecursionError) as error:
        raise RelumeError(f"It is not TOML: {error}. Write lines such as steps = 1000.") from error
    if not written:
        raise RelumeError("It sets nothing. Write lines such as steps = 1000.")
    table: dict[str, Any] = {}
    for key, value in written.items():
        if (name := _named(key.replace("-", "_"), {k: k for k in _KEYS}, "key")) in table:
            raise RelumeError(f"It sets {name} twice. Remove one of the lines.")
        table[name] = value
    if (version := table.pop("version", _VERSION)) != _VERSION:
        raise RelumeError(f"Its version is {version!r:.40}, not {_VERSION}. Upgrade Relume.")
    base = _named(table.pop("base", "tune" if "start" in table else "default"), RECIPES, "recipe")
    if isinstance(layout := table.get("layout"), dict):
        table["layout"] = Layout.from_dict(layout)
    elif layout is not None:
        table["layout"] = _named(layout, LAYOUTS, "layout")
    for key in ("start", "teacher", "feature_model"):
        if isinstance(path := table.get(key), str) and path and os.path.exists(folder / path):  # noqa: PTH110
            table[key] = str((folder / path).resolve())
    return dataclasses.replace(base, **table)


def load_recipe(source: str) -> Recipe:
    if source in RECIPES or not os.path.isfile(source):  # noqa: PTH113  (pathlib raises on long names)
        return _named(source, RECIPES, "recipe")
    try:
        return from_toml(read_text(Path(source)), Path(source).parent)
    except RelumeError as error:
        raise RelumeError(f"Cannot use the recipe {source}. {error}") from error
