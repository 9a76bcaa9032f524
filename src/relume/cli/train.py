"""`relume train`"""

import ctypes
import os
import platform
import shutil
from dataclasses import replace
from pathlib import Path

from relume.cli import console, options
from relume.engines.cores import usable_cores
from relume.errors import RelumeError, require
from relume.files import check_output
from relume.training.pairs import PairSet
from relume.training.recipe import RECIPES
from relume.weights import store

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """Otherwise glibc unmaps every large tensor, and each step faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def train(
    pairs: Path,
    /,
    *,
    output: options.Output,
    recipe: str = "default",
    steps: options.Count | None = None,
    seed: options.Seed = 0,
    eager: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    threads: options.Threads = None,
) -> None:
    """Train a model from scratch.

    Args:
        pairs: A folder made by `relume pairs`.
        output: The model to write, NAME.safetensors. The run is saved in NAME.checkpoint.
        recipe: default, or tiny for a quick trial.
        steps: Instead of the recipe's number of steps.
        seed: Decides the first weights and every batch.
        eager: Do without torch.compile, which needs a C++ compiler and minutes to start.
        resume: Continue an interrupted run.
        overwrite: Replace the model, and any interrupted run.
    """
    if recipe not in RECIPES:
        raise RelumeError(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    if output.suffix != ".safetensors":
        raise RelumeError(f"The output is {output}. End its name in .safetensors.")
    check_output(output, overwrite=overwrite)
    state = output.with_suffix(".checkpoint")
    if state.exists() and not (resume or overwrite):
        raise RelumeError(
            f"{state} holds an interrupted run. Pass --resume, or --overwrite to drop it."
        )
    if resume and not state.exists():
        console.say(f"There is no {state} to resume, so training starts afresh.")
    pair_set = PairSet.open(pairs)
    if not eager and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        raise RelumeError("torch.compile needs a C++ compiler. Install one, or pass --eager.")
    require("torch", "torch")
    from relume.engines.torch.engine import using_threads
    from relume.training import loop, team

    _keep_freed_memory()
    settings = replace(RECIPES[recipe], steps=steps or RECIPES[recipe].steps, seed=seed)
    with team.join() as peers, console.progress("Steps") as progress:
        with using_threads(threads or max(1, usable_cores() // peers.size)):
            model = loop.train(
                pair_set,
                settings,
                team=peers,
                name=output.stem,
                state=state,
                resume=resume and state.exists(),
                compiled=not eager,
                progress=lambda done, _: progress(done, settings.steps) if peers.leads else None,
            )
        if not peers.leads:
            return
    store.save(model, output)
    state.unlink(missing_ok=True)
    console.say(f"Wrote {output}. Score it with `relume eval`.")
