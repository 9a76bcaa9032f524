"""The state of a training run as one safetensors file. See docs/storage.md."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.training.recipe import Recipe

FORMAT, VERSION = "relume-checkpoint", 1


def save(
    path: Path, recipe: Recipe, step: int, network: nn.Module, optimisers: Sequence[Optimizer]
) -> None:
    tensors = {}
    for name, parameter in network.named_parameters():
        tensors[f"{name}/value"] = parameter.detach()
        for optimiser in optimisers:
            state = optimiser.state.get(parameter, {})
            tensors |= {f"{name}/{key}": value.contiguous() for key, value in state.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "step": str(step)}
    metadata["recipe"] = json.dumps(asdict(recipe))
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def restore(path: Path, recipe: Recipe, network: nn.Module, optimisers: Sequence[Optimizer]) -> int:
    """Load the run into `network` and `optimisers`, and return the number of steps done."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            states: dict[str, dict[str, Tensor]] = {}
            for key in file.keys():  # noqa: SIM118
                name, part = key.split("/")
                states.setdefault(name, {})[part] = file.get_tensor(key).clone()
        if (metadata["format"], metadata["version"]) != (FORMAT, str(VERSION)):
            raise RelumeError(f"{path} is not a version {VERSION} checkpoint. Upgrade Relume.")
        stored, wanted = json.loads(metadata["recipe"]), json.loads(json.dumps(asdict(recipe)))
        if changed := [f"{key} {stored[key]}" for key in stored if stored[key] != wanted.get(key)]:
            raise RelumeError(
                f"{path} is from a run with {', '.join(changed)}. Repeat that run's options, or "
                "start afresh with --overwrite."
            )
        owners = {p: o for o in optimisers for group in o.param_groups for p in group["params"]}
        for name, parameter in network.named_parameters():
            parameter.data.copy_(states[name].pop("value"))
            owners[parameter].state[parameter] = states[name]
        return int(metadata["step"])
    except (OSError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise RelumeError(f"{path} is damaged ({error}). Start afresh with --overwrite.") from error
