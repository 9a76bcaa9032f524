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

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.models.registry import RETIRED, is_copy, same_version
from relume.models.renderer.layout import Layout, Level
from relume.training.recipe import LAYOUTS, RECIPES, Recipe

FORMAT, VERSION = "relume-checkpoint", 6
_DEFAULT_1 = Layout(tuple(map(Level, (32, 64, 96, 128), (1, 2, 2, 2))), Level(128, 1), patch=2)


def save(
    path: Path,
    recipe: Any,  # a dataclass
    step: int,
    state: Mapping[str, Tensor],
    optimisers: Sequence[Optimizer],
) -> None:
    tensors = {}
    for name, tensor in state.items():
        tensors[f"{name}/value"] = tensor.detach().contiguous()
        for optimiser in optimisers:
            moments = optimiser.state.get(tensor, {})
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
            if metadata["format"] != FORMAT or int(metadata["version"]) > VERSION:
                raise RelumeError(f"{path} is a newer kind of checkpoint. Upgrade Relume.")
            yield file
    except (
        OSError,
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        raise RelumeError(f"{path} is damaged ({error}). Start afresh with --overwrite.") from error


def _own_keys(recipe: Recipe) -> set[str]:
    """Those that options or a file have set: where it departs from the nearest named recipe."""
    departures = (vars(recipe).items() - vars(named).items() for named in RECIPES.values())
    keys = {key for key, _ in min(departures, key=len)} | {"seed"}
    return keys - {"layout"} if recipe.layout in LAYOUTS.values() else keys


def _without_retired_start(recipe: Recipe) -> Recipe:
    """A checkpoint holds the weights, and default-4 has all else that a retired start gives."""
    start = same_version(recipe.start or "", "glow-1")
    if start not in RETIRED:
        return recipe
    layout = _DEFAULT_1 if start == "default-1" else None
    return replace(recipe, start="default-4", layout=recipe.layout or layout)


def recipe_of(path: Path, wanted: Recipe) -> Recipe:
    """The run's own recipe, since named ones change between releases, with any new `steps`."""
    with _opened(path) as file:
        settings = json.loads(file.metadata()["recipe"])
        layout = settings["layout"] and Layout.from_dict(settings["layout"])
        stored = Recipe(**settings | {"layout": layout})
    own = _own_keys(wanted)
    for key in ("start", "teacher"):
        if (then := getattr(stored, key)) and (now := getattr(wanted, key)):
            wanted = wanted.pinned({now: same_version(now, then)})
            if is_copy(now, then):
                stored = stored.pinned({then: now})
    stored, wanted = _without_retired_start(stored), _without_retired_start(wanted)
    changed = _differences(asdict(stored), asdict(wanted))
    _refuse(path, {key: value for key, value in changed.items() if key in own})
    if changed:
        note = "%s goes on with the recipe that it began with, which differs in: %s."
        logging.getLogger("relume").warning(note, path, ", ".join(changed))
    return stored if changed and "steps" not in own else replace(stored, steps=wanted.steps)


def check_recipe(path: Path, wanted: Any) -> None:
    """For an upscaler's run, of which only the steps may change."""
    with _opened(path) as file:
        stored = dict(json.loads(file.metadata()["recipe"]))
    _refuse(path, _differences(stored, json.loads(json.dumps(asdict(wanted)))))


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in stored.items() if k != "steps" and v != wanted.get(k)}


def _refuse(path: Path, changed: dict[str, Any]) -> None:
    if changed:
        settings = ", ".join(f"{key} {value}" for key, value in changed.items())
        raise RelumeError(
            f"{path} is from a run with {settings}. Repeat that run's options, or start afresh "
            "with --overwrite."
        )


def restore(path: Path, state: Mapping[str, Tensor], optimisers: Sequence[Optimizer]) -> int:
    """Load the run into `state` and `optimisers`, and return the number of steps done."""
    owners = {p: o for o in optimisers for group in o.param_groups for p in group["params"]}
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
