"""Upscaling a picture, a video, a folder or a sequence."""

import os
from collections.abc import Callable

from relume.jobs.dispatch import Result, run_job
from relume.jobs.names import Name, choice_of
from relume.jobs.settings import Settings, Upscaling
from relume.jobs.video_options import VideoOptions
from relume.media.display import Viewing
from relume.models.registry import ModelSource
from relume.pipeline.controls import Controls


def upscale_file(
    input: Name,
    output: Name | None = None,
    *,
    factor: float = 2,
    model: ModelSource = "upscaler",
    motion: Name = "auto",
    motion_scale: tuple[float, float] = (1, 1),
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
    device: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    cluster: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Result:
    """Enlarge a picture, a video, a folder or a numbered sequence, as `relume upscale` does.

    Without `output`, the result goes beside the input as NAME.2x.EXT, for a factor of 2. `jitter`
    names a sequence's side file, and `motion` and `depth` are patterns of files. The other options
    are as for `render_file`.
    """
    ocio = None if ocio is None else os.fspath(ocio)
    settings = Settings(
        renders=False,
        upscaling=Upscaling.of(factor, jitter, jitter_scale, depth, reversed_depth),
        controls=Controls(motion_scale=motion_scale),
        motion=choice_of("motion", motion),
        layer=layer,
        viewing=Viewing(
            exposure=exposure, primaries=primaries, view=view, display=display, ocio=ocio
        ),
        compare=compare,
        quality=quality,
    )
    return run_job(
        input,
        output,
        settings,
        VideoOptions(codec=codec, quality=quality, deinterlace=deinterlace),
        (start, end),
        upscaler=model,
        device=device,
        backend=backend,
        threads=threads,
        overwrite=overwrite,
        resume=resume,
        cluster=cluster,
        progress=progress,
    )
