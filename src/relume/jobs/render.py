"""Rendering a picture, a video, a folder or a sequence."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from relume.engines import ModelSource, as_model
from relume.errors import RelumeError
from relume.files import check_outputs
from relume.frame.controls import Controls
from relume.jobs.batch import check_failures, render_alone, render_batch
from relume.jobs.folder import plan_folder
from relume.jobs.plan import Plan, Task
from relume.jobs.segments.store import Store, folder_for
from relume.jobs.settings import Settings, Source
from relume.jobs.setup import How, Setup
from relume.jobs.video_options import VideoOptions
from relume.media import codecs, images
from relume.media.display import Viewing
from relume.media.patterns import Pattern

Name = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `render_file` did."""

    output: Path
    model: str
    backend: str
    device: str
    precision: str
    frames: int
    seconds: float


def _path(option: str, name: object) -> Path:
    text = os.fspath(name) if isinstance(name, str | os.PathLike) else None
    if not (isinstance(text, str) and text) or "\0" in text:
        raise RelumeError(f"{option} is {name!r:.60}. Give the name of a file.")
    return Path(text)


def _source(option: str, name: Name | None) -> Source | None:
    return None if name is None else Pattern.of_input(path := _path(option, name)) or path


def _beside(source: Path, suffix: str) -> Path:
    return source.with_name(f"{source.stem}.relume{suffix}")


def _plan_picture(source: Path, output: Path | None, settings: Settings) -> Plan | None:
    """None for what FFmpeg is to decode."""
    settings.check_unnumbered(source)
    if not (found := images.identify(source)):
        return None
    suffix = source.suffix if source.suffix.lower() in found.suffixes else found.suffixes[0]
    target = output or _beside(source, suffix)
    if os.path.isdir(target):  # noqa: PTH112  (pathlib raises on a name that is too long)
        raise RelumeError(f"The output {target} is a folder. Give the name of a file.")
    return Plan([Task(source, target, images.format_for(target))], settings, target)


def _plan(
    source: Path,
    output: Path | None,
    settings: Settings,
    video: VideoOptions,
    span: tuple[float | str | None, float | str | None],
) -> Plan | None:
    """None for a video."""
    given: dict[str, object] = {"codec": video.codec, "deinterlace": video.deinterlace or None}
    plan: Plan | None
    if pattern := Pattern.of_input(source):
        from relume.jobs.sequence import plan_sequence

        plan = plan_sequence(pattern, output, settings, *span)
    else:
        given |= {"start": span[0], "end": span[1]}
        planner = plan_folder if os.path.isdir(source) else _plan_picture  # noqa: PTH112
        plan = planner(source, output, settings)
    if plan and (idle := [name for name, value in given.items() if value is not None]):
        raise RelumeError(f"--{idle[0]} is for video, but {source} is none. Leave it out.")
    return plan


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
    unfinished job, and `cluster` is the address of a Ray cluster, or "local".
    """
    started, source = time.perf_counter(), _path("input", input)
    target = None if output is None else _path("output", output)
    settings = Settings(
        controls=Controls() if controls is None else controls,
        motion=Pattern.parse(_path("motion", motion)) or os.fspath(motion),
        mask=_source("mask", mask),
        ui=_source("ui", ui),
        backbuffer=_source("backbuffer", backbuffer),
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
    )
    video = VideoOptions(codec=codec, quality=quality, deinterlace=deinterlace)
    model_files = [Path(model)] if isinstance(model, str | os.PathLike) else []
    if plan := _plan(source, target, settings, video, (start, end)):
        target = plan.output
    else:
        video = replace(video, start=start, end=end)
        target = target or _beside(source, codecs.default_suffix(source, codec))
    store = Store(folder_for(target, is_folder=os.path.isdir(source)))  # noqa: PTH112
    in_segments = not plan or len(plan.tasks) > 1 or cluster is not None
    # An unfinished job knows which of the outputs are its own, and checks the rest.
    may_exist = overwrite or (in_segments and (resume or os.path.isdir(store.folder)))  # noqa: PTH112
    if plan:
        plan.check_outputs(model_files, overwrite=may_exist)
    else:
        guides = [path for path in settings.sources.values() if isinstance(path, Path)]
        check_outputs([target], [source, *guides, *model_files], overwrite=may_exist)
    setup = Setup(
        model=as_model(model),
        device=device,
        backend=backend,
        precision=precision,
        threads=threads,
        seed=seed,
    )
    how = How(
        setup=setup,
        resume=resume,
        overwrite=overwrite,
        cluster=cluster,
        progress=progress or (lambda *_: None),
    )
    if plan:
        written, ran = render_batch(plan, store, how) if in_segments else render_alone(plan, how)
        check_failures(plan, written.failures)
    else:
        from relume.jobs.clip import render_video  # PyAV is slow to import

        written, ran = render_video(source, target, store, settings, video, how)
    seconds = time.perf_counter() - started
    return Result(output=target, **vars(ran), frames=written.frames, seconds=seconds)
