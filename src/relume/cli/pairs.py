"""`relume pairs`"""

import functools
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.engines.cores import usable_cores
from relume.errors import require
from relume.jobs.cluster import on_every_core


def pairs(
    *,
    output: options.Output,
    scenes: options.Count = 260,
    views: options.Count = 8,
    size: Annotated[int, Parameter(validator=validators.Number(gte=32, lte=2048))] = 320,
    seed: options.Seed = 0,
    assets: Path = Path("/usr/share/sweethome3d/furniture"),
    photos: Path = Path("/usr/share/backgrounds"),
    threads: options.Threads = None,
    cluster: options.Cluster = None,
) -> None:
    """Render training pairs. Run it again to continue, or to add scenes.

    Args:
        output: The pair set's folder.
        scenes: How many scenes. The first and every twentieth are held out.
        views: Pairs per scene. In every second scene the last three are a camera move.
        size: The side of each picture, in pixels.
        seed: Decides every scene.
        assets: A folder with Sweet Home 3D's furniture libraries (.sh3f).
        photos: A folder with the pictures of Debian's lomiri-wallpapers-16.04.
    """
    require("train", "mitsuba", "pyoidn", "scipy", "threadpoolctl", "trimesh")
    from relume.training.generate import Spread, generate, in_processes

    spread: Spread = functools.partial(in_processes, threads or usable_cores())
    if cluster is not None:
        spread = functools.partial(on_every_core, cluster, writes=output, most=threads)
    with console.progress("Scenes") as progress:
        generate(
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
    console.say(f"Wrote {scenes * views} rendered pairs to {output}.")
