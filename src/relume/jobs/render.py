"""Rendering a picture, a video, a folder or a sequence."""

import os
from collections.abc import Callable

from relume.errors import RelumeError
from relume.jobs.dispatch import Result, run_job
from relume.jobs.names import Name, choice_of, source_of
from relume.jobs.settings import Settings, Upscaling
from relume.jobs.video_options import VideoOptions
from relume.media.display import Viewing
from relume.models.registry import ModelSource
from relume.pipeline.controls import Controls


def render_file(
    input: Name,
    output: Name | None = None,
    *,
    controls: Controls | None = None,
    model: ModelSource = "default",
    motion: Name = "auto",
    mask: Name | None = None,
    ui: Name | None = None,
    backbuffer: Name | None = None,
    upscale: float | None = None,
    upscaler: ModelSource = "upscaler",
    jitter: Name = "auto",
    jitter_scale: tuple[float, float] = (1, 1),
    depth: Name = "auto",
    reversed_depth: bool = False,
    compare: str | None = None,
    layer: str | None = None,
    exposure: float | None = None,
    primaries: str | None = None,
    view: str | None = None,
    display: str | None = None,
    ocio: Name | None = None,
    codec: str | None = None,
    quality: int | None = None,
    start: float | str | None = None,
    end: float | str | None = None,
    deinterlace: bool = False,
    seed: int = 0,
    device: str = "auto",
    backend: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    cluster: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Result:
    """Render a picture, a video, a folder or a numbered sequence, as `relume render` does.

    Without `output`, the result goes beside the input as NAME.relume.EXT. Where there are several
    frames or files, `progress` is called with the number done and the total, if known. What the
    output cannot keep is logged as a warning to the logger "relume". If some files of a folder or
    sequence fail, the error comes after the others have been written. `resume` continues an
    unfinished job, and `cluster` is the address of a Ray cluster, or "local". With `upscale`,
    each rendered frame is enlarged by that factor, as `upscale_file` would.
    """
    upscaling = Upscaling.of(
        1 if upscale is None else upscale, jitter, jitter_scale, depth, reversed_depth
    )
    if upscale is None and (upscaling != Upscaling(factor=1) or upscaler != "upscaler"):
        raise RelumeError(
            "--upscaler and the options for jitter and depth are for upscaling. Add --upscale "
            "with a factor, or leave them out."
        )
    settings = Settings(
        controls=Controls() if controls is None else controls,
        motion=choice_of("motion", motion),
        mask=source_of("mask", mask),
        ui=source_of("ui", ui),
        backbuffer=source_of("backbuffer", backbuffer),
        layer=layer,
        viewing=Viewing(
            exposure=exposure,
            primaries=primaries,
            view=view,
            display=display,
            ocio=None if ocio is None else os.fspath(ocio),
        ),
        compare=compare,
        quality=quality,
        upscaling=None if upscale is None else upscaling,
    )
    return run_job(
        input,
        output,
        settings,
        VideoOptions(codec=codec, quality=quality, deinterlace=deinterlace),
        (start, end),
        model=model,
        upscaler=upscaler,
        precision=precision,
        seed=seed,
        device=device,
        backend=backend,
        threads=threads,
        overwrite=overwrite,
        resume=resume,
        cluster=cluster,
        progress=progress,
    )
