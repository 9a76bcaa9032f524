"""`relume pairs`"""

import functools
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.engines.cores import usable_cores
from relume.errors import RelumeError, require
from relume.jobs.cluster import on_every_core

_SIDES = validators.Number(gte=32, lte=2048)
_DEFAULTS = {"renderer": (260, 8, 320), "upscaler": (60, 4, 64)}  # scenes, views, size
_Count = Annotated[options.Count | None, Parameter(show_default=False)]


def pairs(
    *,
    output: options.Output,
    kind: Literal["renderer", "upscaler"] = "renderer",
    scenes: _Count = None,
    views: _Count = None,
    size: Annotated[int | None, Parameter(validator=_SIDES, show_default=False)] = None,
    seed: options.Seed = 0,
    traced: bool = False,
    assets: Path = Path("/usr/share/sweethome3d/furniture"),
    photos: Path = Path("/usr/share/backgrounds"),
    threads: options.Threads = None,
    cluster: options.Cluster = None,
) -> None:
    """Render training pairs. Run it again to continue, or to add scenes.

    Args:
        output: The set's folder.
        kind: Pairs for the renderer, or clips for the upscaler.
        scenes: How many scenes: 260, of which the first and every twentieth are held out. For the
            upscaler 60, and every twelfth.
        views: Pairs per scene: 8. In every second scene the last three are a camera move. For the
            upscaler 4, each of which gives about 14 clips and stills.
        size: The side of each picture, in pixels: 320. For the upscaler 64, before enlarging.
        seed: Decides every scene.
        traced: Path-trace the training pairs too, for the `traced` loss term. It doubles the time.
        assets: A folder with Sweet Home 3D's furniture libraries (.sh3f).
        photos: A folder with the pictures of Debian's lomiri-wallpapers-16.04.
    """
    if traced and kind != "renderer":
        raise RelumeError("The upscaler's clips have no path-traced pictures. Leave out --traced.")
    require("train", "mitsuba", "pyoidn", "scipy", "threadpoolctl", "trimesh")
    from relume.training.generate import Spread, generate, in_processes
    from relume.training.upscaling.scenes.generate import generate as generate_clips

    usual = _DEFAULTS[kind]
    scenes, views, size = scenes or usual[0], views or usual[1], size or usual[2]
    spread: Spread = functools.partial(in_processes, threads or usable_cores())
    if cluster is not None:
        spread = functools.partial(on_every_core, cluster, writes=output, most=threads)
    fill = functools.partial(generate, traced=traced) if kind == "renderer" else generate_clips
    with console.progress("Scenes") as progress:
        fill(
            output,
            assets=assets,
            photos=photos,
            scenes=scenes,
            views=views,
            size=size,
            seed=seed,
            spread=spread,
            progress=progress,
        )
    made = f"{scenes * views} rendered pairs" if kind == "renderer" else f"{scenes} scenes of clips"
    console.say(f"Wrote {made} to {output}.")
