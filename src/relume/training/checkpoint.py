"""The state of a training run as one safetensors file. See docs/storage.md."""

import contextlib
import json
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
from relume.network.layout import Layout
from relume.training import released_recipes
from relume.training.recipe import LAYOUTS, RECIPES, Recipe
from relume.weights.load import RETIRED, is_copy, same_version

FORMAT, VERSION = "relume-checkpoint", 6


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


def _as_released(wanted: Recipe, stored: Recipe) -> Iterator[Recipe]:
    """What the options that give `wanted` may have given in Relume 0.1, for each named recipe.

    A value that a named recipe or layout has today stands for the one that it had then.
    """
    for name, layout in released_recipes.LAYOUTS.items():
        if (wanted.layout, stored.layout) == (LAYOUTS[name], layout):
            wanted = replace(wanted, layout=layout)
    for name, then in released_recipes.RECIPES.items():
        inherited = vars(wanted).items() & vars(RECIPES[name]).items()
        kept = dict(vars(stored).items() & vars(then).items())
        yield replace(wanted, **{key: kept[key] for key, _ in inherited if key in kept})


def _without_retired_start(recipe: Recipe) -> Recipe:
    """A checkpoint holds the weights, and default-4 has all else that a retired start gives."""
    start = same_version(recipe.start or "", "glow-1")
    if start not in RETIRED:
        return recipe
    layout = released_recipes.DEFAULT_1_LAYOUT if start == "default-1" else None
    return replace(recipe, start="default-4", layout=recipe.layout or layout)


def _changes(stored: Recipe, wanted: Recipe) -> list[str]:
    """A model is unchanged if its name once stood for the run's, or if it is a copy of that."""
    same = {
        key: then
        for key in ("start", "teacher")
        if (then := getattr(stored, key)) and (now := getattr(wanted, key))
        if same_version(now, then) == then or is_copy(now, then)
    }
    return _differences(asdict(stored), asdict(wanted) | same)


def recipe_of(path: Path, wanted: Recipe) -> Recipe:
    """The recipe to go on with, if `wanted` is from the run's own options. The steps may differ."""
    with _opened(path) as file:
        settings = json.loads(file.metadata()["recipe"])
        layout = settings["layout"] and Layout.from_dict(settings["layout"])
        stored = Recipe(**settings | {"layout": layout})
    readings = [wanted, *_as_released(wanted, stored)]
    readings += [*map(_without_retired_start, readings)]  # as an earlier resumption stored it
    wanted = min(readings, key=lambda r: (len(_changes(stored, r)), r.steps != stored.steps))
    _refuse(path, _changes(stored, wanted))
    # Stored names have numbers, so `default` goes on meaning what it meant when the run began.
    names = [name for name in (stored.start, stored.teacher) if name]
    return _without_retired_start(wanted.pinned({n.rpartition("-")[0]: n for n in names}))


def check_recipe(path: Path, wanted: Any) -> None:
    """For an upscaler's run, of which only the steps may change."""
    with _opened(path) as file:
        stored = dict(json.loads(file.metadata()["recipe"]))
    _refuse(path, _differences(stored, json.loads(json.dumps(asdict(wanted)))))


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [f"{k} {v}" for k, v in stored.items() if k != "steps" and v != wanted.get(k)]


def _refuse(path: Path, changed: list[str]) -> None:
    if changed:
        raise RelumeError(
            f"{path} is from a run with {', '.join(changed)}. Repeat that run's options, or start "
            "afresh with --overwrite."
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
