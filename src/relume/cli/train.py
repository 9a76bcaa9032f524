"""`relume train`"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from cyclopts import Parameter

from relume.cli import console, options
from relume.engines.cores import usable_cores
from relume.errors import RelumeError, require
from relume.files import check_output


class _Kind(NamedTuple):
    """What differs between training a renderer and training an upscaler."""

    load_recipe: Callable[[str], Any]
    open_set: Callable[[Path], Any]
    train: Callable[..., Any]
    save: Callable[[Any, Path], None]


def _renderer(eager: bool) -> _Kind:
    from relume.training.pairs import PairSet
    from relume.training.recipe_file import load_recipe
    from relume.weights.store import save

    def run(*arguments: Any, **keywords: Any) -> Any:
        from relume.training import loop

        return loop.train(*arguments, **keywords, compiled=not eager)

    return _Kind(load_recipe, PairSet.open, run, save)


def _upscaler() -> _Kind:
    require("torch", "torch")
    from relume.training.upscaling import clips, recipe, run
    from relume.upscaler.store import save

    return _Kind(recipe.load_recipe, clips.ClipSet.open, run.train, save)


def _kind_of(folders: list[Path], eager: bool) -> _Kind:
    from relume.training.upscaling.clips import holds_clips

    clip_sets = [folder for folder in folders if holds_clips(folder)]
    if clip_sets and (others := [folder for folder in folders if folder not in clip_sets]):
        raise RelumeError(
            f"{clip_sets[0]} holds clips for an upscaler, and {others[0]} does not. Give folders "
            "of one kind."
        )
    return _upscaler() if clip_sets else _renderer(eager)


def train(
    pairs: Path,
    /,
    *more: Path,
    output: options.Output,
    recipe: Annotated[str | None, Parameter(show_default=False)] = None,
    start: Annotated[str | None, Parameter(name="--from", show_default=False)] = None,
    steps: Annotated[options.Count | None, Parameter(show_default=False)] = None,
    seed: Annotated[options.Seed | None, Parameter(show_default=False)] = None,
    device: str = "auto",
    eager: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    threads: options.Threads = None,
) -> None:
    """Train a model, from scratch or from another.

    Args:
        pairs: A folder made by `relume pairs`, or your own with input/ and target/ or photos/.
            Clips, from `relume pairs --kind upscaler`, train an upscaler.
        more: More such folders.
        output: The model to write, NAME.safetensors. Beside it go NAME.checkpoint and NAME.logs.
        recipe: default, fast, tune, look, tiny, or a TOML file. By default tune with --from.
            For clips: default, tune, tiny, or a TOML file.
        start: A shipped model's name, or any file of weights, to start from.
        steps: Instead of the recipe's number of steps.
        seed: Decides the first weights and every batch.
        device: auto, cpu, or a PyTorch device such as cuda.
        eager: Do without torch.compile, which needs a C++ compiler and minutes to start.
            Upscalers never use it.
        resume: Continue an interrupted run.
        overwrite: Replace the model, and any interrupted run.
    """
    kind = _kind_of([pairs, *more], eager)
    settings = kind.load_recipe(recipe or ("tune" if start else "default"))
    settings = replace(
        settings,
        start=start or settings.start,
        steps=steps or settings.steps,
        seed=settings.seed if seed is None else seed,
    )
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
    sets = [kind.open_set(folder) for folder in (pairs, *more)]
    require("torch", "torch")
    from relume.engines.torch.engine import using_threads
    from relume.training import team
    from relume.training.tuning import tuned_cpu

    with tuned_cpu(), team.join(device) as peers, console.progress("Steps") as progress:
        with using_threads(threads or max(1, usable_cores() // peers.size)):
            model = kind.train(
                sets,
                settings,
                team=peers,
                name=output.stem,
                state=state,
                logs=output.with_suffix(".logs"),
                resume=resume and state.exists(),
                progress=progress if peers.leads else lambda *_: None,
            )
        if not peers.leads:
            return
    kind.save(model, output)
    state.unlink(missing_ok=True)
    console.say(f"Wrote {output}, trained on {peers.device}. Score it with `relume eval`.")
