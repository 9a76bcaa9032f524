"""`relume train`"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.errors import RelumeError, require
from relume.files import check_output
from relume.system import usable_cores

_MINUTES = validators.Number(gt=0, lte=10**7)
_SHARE = validators.Number(gt=0, lte=1)
_Place = Annotated[Path | None, Parameter(show_default=False)]
_ENDLESS = 10**9  # steps


class _Kind(NamedTuple):
    """What differs between training a renderer and training an upscaler."""

    load_recipe: Callable[[str], Any]
    open_data: Callable[[], Any]
    train: Callable[..., Any]
    save: Callable[[Any, Path], None]


def _library(paths: dict[str, Path | None], variety: float, workers: int) -> Any:
    require("torch", "torch")
    from relume.training.scenes.library import Library
    from relume.training.scenes.pack import Sources, cached_pack

    sources = Sources(**{name: path for name, path in paths.items() if path})
    return Library.open(cached_pack(sources), variety=variety, workers=workers)


def _renderer(open_data: Callable[[], Any], eager: bool, minutes: float | None) -> _Kind:
    from relume.models.store import save
    from relume.training.recipe_file import load_recipe

    def run(*arguments: Any, **keywords: Any) -> Any:
        from relume.training import loop

        seconds = 60 * minutes if minutes else math.inf
        return loop.train(*arguments, **keywords, compiled=not eager, seconds=seconds)

    return _Kind(load_recipe, open_data, run, save)


def _upscaler(folders: tuple[Path, ...]) -> _Kind:
    require("torch", "torch")
    from relume.models.store import save
    from relume.training.upscaling import clips, recipe, run

    return _Kind(recipe.load_recipe, lambda: [*map(clips.ClipSet.open, folders)], run.train, save)


def _kind_of(folders: tuple[Path, ...], eager: bool, minutes: float | None) -> _Kind:
    from relume.training.pairs import PairSet
    from relume.training.upscaling.clips import holds_clips

    clip_sets = [folder for folder in folders if holds_clips(folder)]
    if not clip_sets:
        return _renderer(lambda: [*map(PairSet.open, folders)], eager, minutes)
    if others := [folder for folder in folders if folder not in clip_sets]:
        raise RelumeError(
            f"{clip_sets[0]} holds clips for an upscaler, and {others[0]} does not. Give folders "
            "of one kind."
        )
    if minutes:
        raise RelumeError("An upscaler's run has no time budget. Give --steps, not --minutes.")
    return _upscaler(folders)


def train(
    *pairs: Path,
    output: options.Output,
    recipe: Annotated[str | None, Parameter(show_default=False)] = None,
    start: Annotated[str | None, Parameter(name="--from", show_default=False)] = None,
    steps: Annotated[options.Count | None, Parameter(show_default=False)] = None,
    minutes: Annotated[float | None, Parameter(validator=_MINUTES, show_default=False)] = None,
    seed: Annotated[options.Seed | None, Parameter(show_default=False)] = None,
    assets: _Place = None,
    freedoom: _Place = None,
    fonts: _Place = None,
    variety: Annotated[float, Parameter(validator=_SHARE)] = 1.0,
    device: str = "auto",
    eager: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    threads: options.Threads = None,
) -> None:
    """Train a model, from scratch or from another.

    Args:
        pairs: Folders made by `relume pairs`, or your own with input/ and target/ or photos/.
            Clips, from `relume pairs --kind upscaler`, train an upscaler. With no folder, scenes
            are traced as training goes, which suits a GPU.
        output: The model to write, NAME.safetensors. Beside it go NAME.checkpoint and NAME.logs.
        recipe: default, fast, tune, look, tiny, or a TOML file. By default tune with --from.
            For clips: default, tune, tiny, or a TOML file.
        start: A shipped model's name, or any file of weights, to start from.
        steps: Instead of the recipe's number of steps.
        minutes: Train for this long, or until --steps. The learning rate falls with the time.
        seed: Decides the first weights and every batch.
        assets: With no folder: the furniture, or an asset pack, as for `relume pairs`.
        freedoom: With no folder: freedoom2.wad, as for `relume pairs`.
        fonts: With no folder: the folder of the DejaVu fonts, as for `relume pairs`.
        variety: With no folder: the share of the models and textures to use.
        device: auto, cpu, or a PyTorch device such as cuda.
        eager: Do without torch.compile, which needs a C++ compiler and minutes to start, and
            without CUDA graphs. Upscalers use neither.
        resume: Continue an interrupted run.
        overwrite: Replace the model, and any interrupted run.
    """
    paths = {"furniture": assets, "freedoom": freedoom, "fonts": fonts}
    if not pairs:
        workers = threads or usable_cores()
        kind = _renderer(lambda: _library(paths, variety, workers), eager, minutes)
    elif any(paths.values()) or variety < 1:
        raise RelumeError(
            "--assets, --freedoom, --fonts and --variety are for scenes that are traced as "
            "training goes. Leave them out, or leave out the folders."
        )
    else:
        kind = _kind_of(pairs, eager, minutes)
    settings = kind.load_recipe(recipe or ("tune" if start else "default"))
    settings = replace(
        settings,
        start=start or settings.start,
        steps=steps or (_ENDLESS if minutes else settings.steps),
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
    data = kind.open_data()
    require("torch", "torch")
    from relume.backends.torch.device import using_threads
    from relume.training import team
    from relume.training.tuning import tuned_cpu

    with tuned_cpu(), team.join(device) as peers, console.progress("Steps") as progress:
        if peers.leads and not pairs and peers.device.type != "cuda":
            console.say("Scenes are traced on the CPU, which is slow. `relume pairs` keeps them.")
        with using_threads(threads or max(1, usable_cores() // peers.size)):
            model = kind.train(
                data,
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
