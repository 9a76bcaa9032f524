"""The state of a training run as one safetensors file. See docs/storage.md."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor
from torch.optim import Optimizer

from relume.errors import RelumeError, require
from relume.files import atomic_write
from relume.models.registry import RETIRED, is_copy, same_version
from relume.models.renderer.layout import Layout, Level
from relume.training import config
from relume.training.config import Recipe, RecipeT, RendererRecipe

FORMAT, VERSION = "relume-checkpoint", 6
_DEFAULT_1 = Layout(tuple(map(Level, (32, 64, 96, 128), (1, 2, 2, 2))), Level(128, 1), patch=2)


def save(
    path: Path,
    recipe: Recipe,
    step: int,
    state: Mapping[str, Tensor],
    optimizers: Sequence[Optimizer],
) -> None:
    tensors = {}
    for name, tensor in state.items():
        tensors[f"{name}/value"] = tensor.detach().contiguous()
        for optimizer in optimizers:
            moments = optimizer.state.get(tensor, {})
            tensors |= {f"{name}/{key}": value.contiguous() for key, value in moments.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "step": str(step)}
    metadata["recipe"] = json.dumps(asdict(recipe))
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata["format"] != FORMAT or int(metadata["version"]) != VERSION:
                raise RelumeError(
                    f"{path} is no checkpoint of version {VERSION}. Upgrade Relume, or start "
                    "afresh with --overwrite."
                )
            yield file
    except (
        OSError,
        KeyError,
        TypeError,
        ValueError,
        ArithmeticError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        raise RelumeError(f"{path} is damaged ({error}). Start afresh with --overwrite.") from error


def _without_retired_start(recipe: RecipeT) -> RecipeT:
    """A checkpoint holds the weights, and default-4 has all else that a retired start gives."""
    if not isinstance(recipe, RendererRecipe):
        return recipe
    start = same_version(recipe.start or "", "glow-1")
    if start not in RETIRED:
        return recipe
    layout = _DEFAULT_1 if start == "default-1" else None
    return replace(recipe, start="default-4", layout=recipe.layout or layout)


def stored_recipe(path: Path, kind: type[RecipeT]) -> RecipeT:
    with _opened(path) as file:
        return config.from_dict(kind, dict(json.loads(file.metadata()["recipe"])))


def validate_recipe(path: Path, kind: type[Recipe]) -> None:
    """Check each stored value, as those of a recipe file are."""
    values = vars(stored_recipe(path, kind))
    require("train", "pydantic")
    try:
        config.validated(kind, values)
    except RelumeError as error:
        raise RelumeError(
            f"{path} holds a damaged recipe. Start afresh with --overwrite."
        ) from error


def resumed_recipe(path: Path, wanted: RecipeT) -> RecipeT:
    """The run's own recipe, since named ones change between releases, with any new `steps`.

    It is an error if `wanted` overrides another key with a value that the run did not have.
    """
    stored, overridden = stored_recipe(path, type(wanted)), config.overridden_keys(wanted)
    for key in sorted(stored.models.keys() & wanted.models.keys()):
        then, now = stored.models[key], wanted.models[key]
        wanted = wanted.pinned({now: same_version(now, then)})
        if is_copy(now, then):
            stored = stored.pinned({then: now})
    stored, wanted = _without_retired_start(stored), _without_retired_start(wanted)
    asked = asdict(wanted)
    changed = {k: v for k, v in asdict(stored).items() if k != "steps" and v != asked[k]}
    conflicts = [f"{key} {value}" for key, value in changed.items() if key in overridden]
    if conflicts:
        raise RelumeError(
            f"{path} is from a run with {', '.join(conflicts)}. Repeat that run's options, or "
            "start afresh with --overwrite."
        )
    if changed:
        note = "%s goes on with the recipe that it began with, which differs in: %s."
        logging.getLogger("relume").warning(note, path, ", ".join(changed))
    return stored if changed and "steps" not in overridden else replace(stored, steps=wanted.steps)


def restore(path: Path, state: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> int:
    """Load the run into `state` and `optimizers`, and return the number of steps done."""
    owners = {p: o for o in optimizers for group in o.param_groups for p in group["params"]}
    with _opened(path) as file:
        stored: dict[str, dict[str, Tensor]] = {}
        for key in file.keys():  # noqa: SIM118
            name, part = key.split("/")
            stored.setdefault(name, {})[part] = file.get_tensor(key)
        for name, tensor in state.items():
            tensor.data.copy_(stored[name].pop("value"))
            if tensor in owners:
                moments = {key: v.to(tensor.device, copy=True) for key, v in stored[name].items()}
                owners[tensor].state[tensor] = moments
        return int(file.metadata()["step"])
