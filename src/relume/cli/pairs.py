"""`relume pairs`"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.errors import RelumeError, require
from relume.jobs.executors import on_every_core
from relume.system import usable_cores

_SIDES = validators.Number(gte=32, lte=2048)
_DEFAULTS = {"renderer": (500, 4, 512), "upscaler": (60, 4, 64)}  # scenes, views, size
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
    freedoom: Path = Path("/usr/share/games/doom/freedoom2.wad"),
    fonts: Path = Path("/usr/share/fonts/truetype/dejavu"),
    photos: Path = Path("/usr/share/backgrounds"),
    variety: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] = 1.0,
    device: str = "auto",
    threads: options.Threads = None,
    cluster: options.Cluster = None,
) -> None:
    """Render training pairs. Run it again to continue, or to add scenes.

    Args:
        output: The set's folder.
        kind: Pairs for the renderer, or clips for the upscaler.
        scenes: How many scenes: 500, of which the first and every twentieth are held out. For the
            upscaler 60, and every twelfth.
        views: Pairs per scene: 4. In every second scene the last three are a camera move. For the
            upscaler 4, each of which gives about 14 clips and stills.
        size: The side of each picture, in pixels: 512. For the upscaler 64, before enlarging.
        seed: Decides every scene.
        traced: Path-trace the training pairs too, for the `traced` loss term. It is much slower.
        assets: A folder with Sweet Home 3D's furniture libraries (.sh3f), or an asset pack.
        freedoom: Freedoom's freedoom2.wad, for walls, floors and sprites.
        fonts: A folder with the DejaVu fonts, for HUDs.
        photos: A folder with the pictures of Debian's lomiri-wallpapers-16.04.
        variety: The share of the models and textures to use. A small one starts sooner.
        device: cpu, or an NVIDIA GPU such as cuda or cuda:1, which needs nvcc. auto takes such a
            GPU if there is one.
    """
    if traced and kind != "renderer":
        raise RelumeError("The upscaler's clips have no path-traced pictures. Leave out --traced.")
    on_cpu = kind == "upscaler" or cluster is not None
    if on_cpu and device not in ("auto", "cpu"):
        raise RelumeError("Clips, and a cluster's pairs, are traced on CPUs. Leave out --device.")
    require("train", "threadpoolctl")
    from relume.training.data.generate import ParallelMap, in_processes
    from relume.training.scenes.pack import Sources

    workers = cores = threads or usable_cores()
    fill: Callable[..., object]
    if kind == "renderer":
        require("train", "mitsuba", "pyoidn", "torch")
        from relume.training.data.generate_pairs import choose_device, generate_pairs

        device, workers = choose_device("cpu" if on_cpu else device, cores)
        fill = functools.partial(generate_pairs, device=device, traced=traced)
    else:
        from relume.training.data.generate_clips import generate_clips

        fill = generate_clips
    usual = _DEFAULTS[kind]
    scenes, views, size = scenes or usual[0], views or usual[1], size or usual[2]
    parallel_map: ParallelMap = functools.partial(in_processes, workers)
    if cluster is not None:
        parallel_map = functools.partial(on_every_core, cluster, writes=output, most=threads)
    with console.progress("Scenes") as progress:
        fill(
            output,
            sources=Sources(assets, freedoom, fonts),
            photos=photos,
            scenes=scenes,
            views=views,
            size=size,
            seed=seed,
            variety=variety,
            threads=cores,
            parallel_map=parallel_map,
            progress=progress,
        )
    made = f"{scenes * views} rendered pairs" if kind == "renderer" else f"{scenes} scenes of clips"
    console.say(f"Wrote {made} to {output}.")
