"""`relume train`"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.errors import RelumeError, require
from relume.files import check_output
from relume.system import usable_cores

_MINUTES = validators.Number(gt=0, lte=10**7)
_SHARE = validators.Number(gt=0, lte=1)
_Place = Annotated[Path | None, Parameter(show_default=False)]
_ENDLESS = 10**9  # steps


def _are_clip_sets(folders: tuple[Path, ...]) -> bool:
    from relume.training.data.clips import holds_clips

    clip_sets = [folder for folder in folders if holds_clips(folder)]
    others = [folder for folder in folders if folder not in clip_sets]
    if clip_sets and others:
        raise RelumeError(
            f"{clip_sets[0]} holds clips for an upscaler, and {others[0]} does not. Give folders "
            "of one kind."
        )
    return bool(clip_sets)


def _checkpoint_path(output: Path, *, resume: bool, overwrite: bool) -> Path:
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
    return state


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
    from relume.models import store
    from relume.training import config
    from relume.training.data.clips import ClipSet
    from relume.training.data.pairs import PairSet

    paths = {"furniture": assets, "freedoom": freedoom, "fonts": fonts}
    if pairs and (any(paths.values()) or variety < 1):
        raise RelumeError(
            "--assets, --freedoom, --fonts and --variety are for scenes that are traced as "
            "training goes. Leave them out, or leave out the folders."
        )
    on_clips = _are_clip_sets(pairs)
    kind: Any = config.UpscalerRecipe if on_clips else config.RendererRecipe
    settings = config.load_recipe(kind, recipe or ("tune" if start else "default"))
    settings = replace(
        settings,
        start=start or settings.start,
        steps=steps or (_ENDLESS if minutes else settings.steps),
        seed=settings.seed if seed is None else seed,
    )
    state = _checkpoint_path(output, resume=resume, overwrite=overwrite)
    data: object = [(ClipSet if on_clips else PairSet).open(folder) for folder in pairs]
    require("torch", "torch")
    from relume.backends.torch.device import using_threads
    from relume.training import checkpoint, trainer
    from relume.training.runtime import process_group, tuned_cpu
    from relume.training.scenes.library import Library
    from relume.training.scenes.pack import Sources, cached_pack
    from relume.training.tasks.renderer import RendererTask
    from relume.training.tasks.upscaler import UpscalerTask

    resume = resume and state.exists()
    if resume:
        checkpoint.validate_recipe(state, kind)
    if not pairs:
        pack = cached_pack(Sources(**{name: path for name, path in paths.items() if path}))
        data = Library.open(pack, variety=variety, workers=threads or usable_cores())
    task: type[trainer.Task[Any, Any]] = UpscalerTask if on_clips else RendererTask
    with tuned_cpu(), process_group(device) as group, console.progress("Steps") as progress:
        if group.is_main and not pairs and group.device.type != "cuda":
            console.say("Scenes are traced on the CPU, which is slow. `relume pairs` keeps them.")
        with using_threads(threads or max(1, usable_cores() // group.size)):
            model = trainer.train(
                task,
                data,
                settings,
                group=group,
                name=output.stem,
                state=state,
                logs=output.with_suffix(".logs"),
                resume=resume,
                compiled=not eager,
                seconds=60 * minutes if minutes else math.inf,
                progress=progress if group.is_main else lambda *_: None,
            )
        if not group.is_main:
            return
    store.save(model, output)
    state.unlink(missing_ok=True)
    console.say(f"Wrote {output}, trained on {group.device}. Score it with `relume eval`.")
