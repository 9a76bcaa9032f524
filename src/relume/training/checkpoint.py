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
from relume.network.layout import Layout
from relume.training.recipe import Recipe

FORMAT, VERSION = "relume-checkpoint", 6
_READABLE = [str(version) for version in range(1, VERSION + 1)]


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
            if metadata["format"] != FORMAT or metadata["version"] not in _READABLE:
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


def recipe_of(path: Path, wanted: Recipe) -> Recipe:
    """The recipe to go on with: the run's, if only the steps of `wanted` differ from it."""
    with _opened(path) as file:
        settings, version = json.loads(file.metadata()["recipe"]), file.metadata()["version"]
        layout = settings["layout"] and Layout.from_dict(settings["layout"])
        stored = Recipe(**settings | {"layout": layout})
    if version == "1":  # the named recipes have changed since, so the run keeps its own
        wanted = replace(stored, seed=wanted.seed)
    if version == "2":
        stored = stored.pinned({"default": "default-2"})
    if version in ("2", "3", "4", "5"):
        logging.getLogger("relume").warning("%s is older, and keeps its own recipe.", path)
        wanted = replace(stored, seed=wanted.seed, steps=wanted.steps)
    # `default` still means the model that it meant when the run began.
    wanted = wanted.pinned({n.rpartition("-")[0]: n for n in (stored.start, stored.teacher) if n})
    _check_same(path, asdict(stored), asdict(wanted))
    return wanted


def check_recipe(path: Path, wanted: Any) -> None:
    """For an upscaler's run, of which only the steps may change."""
    with _opened(path) as file:
        stored = dict(json.loads(file.metadata()["recipe"]))
    _check_same(path, stored, json.loads(json.dumps(asdict(wanted))))


def _check_same(path: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if changed := [f"{k} {v}" for k, v in stored.items() if k != "steps" and v != wanted.get(k)]:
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
            if name.startswith("probe.") and file.metadata()["version"] == "1":
                continue
            tensor.data.copy_(stored[name].pop("value"))
            if tensor in owners:
                moments = {key: v.to(tensor.device, copy=True) for key, v in stored[name].items()}
                owners[tensor].state[tensor] = moments
        return int(file.metadata()["step"])
