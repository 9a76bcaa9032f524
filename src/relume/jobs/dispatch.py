"""From an input to the job of its kind: a picture, a video, a folder or a sequence."""

import contextlib
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from relume.errors import RelumeError
from relume.files import check_outputs
from relume.jobs.batch import check_failures, render_alone, render_batch
from relume.jobs.folder import plan_folder
from relume.jobs.names import Name, path_of
from relume.jobs.plan import Plan, Task
from relume.jobs.segments import identity
from relume.jobs.segments.store import HEADER, Store, folder_for
from relume.jobs.settings import Settings
from relume.jobs.setup import How, Progress, Setup
from relume.jobs.video_options import VideoOptions
from relume.media import codecs, images
from relume.media.patterns import Pattern
from relume.models.registry import ModelSource, as_model, as_upscaler, same_version
from relume.pipeline.controls import Scale

Span = tuple[float | str | None, float | str | None]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `render_file` or `upscale_file` did."""

    output: Path
    model: str
    backend: str
    device: str
    precision: str
    scale: Scale | None  # None where nothing is rendered
    frames: int
    seconds: float


def _beside(source: Path, settings: Settings, suffix: str) -> Path:
    return source.with_name(f"{source.stem}{settings.tag}{suffix}")


def _plan_picture(source: Path, output: Path | None, settings: Settings) -> Plan | None:
    """None for what FFmpeg is to decode."""
    settings.check_unnumbered(source)
    if not (found := images.identify(source)):
        return None
    suffix = source.suffix if source.suffix.lower() in found.suffixes else found.suffixes[0]
    target = output or _beside(source, settings, suffix)
    if os.path.isdir(target):  # noqa: PTH112  (pathlib raises on a name that is too long)
        raise RelumeError(f"The output {target} is a folder. Give the name of a file.")
    return Plan([Task(source, target, images.format_for(target))], settings, target)


def _plan(
    source: Path, output: Path | None, settings: Settings, video: VideoOptions, span: Span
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


def _continued(
    settings: Settings, model: ModelSource, store: Store
) -> tuple[Settings, ModelSource]:
    """With what the defaults, and a name such as `default`, meant when the job began."""
    with contextlib.suppress(OSError):  # which is reported when the folder is locked
        if header := store.read(HEADER):
            controls = identity.continued(settings.controls, header["identity"])
            settings = replace(settings, controls=controls)
            if isinstance(model, str):
                model = same_version(model, header["model"].partition("+")[0])
    return settings, model


def run_job(
    input: Name,
    output: Name | None,
    settings: Settings,
    video: VideoOptions,
    span: Span,
    *,
    model: ModelSource = "default",
    upscaler: ModelSource,
    precision: str | None = None,
    seed: int = 0,
    device: str,
    backend: str,
    threads: int | None,
    overwrite: bool,
    resume: bool,
    cluster: str | None,
    progress: Progress | None,
) -> Result:
    """`settings` say which of the two models are used."""
    started, source = time.perf_counter(), path_of("input", input)
    target = None if output is None else path_of("output", output)
    model_files = [Path(m) for m in (model, upscaler) if isinstance(m, str | os.PathLike)]
    if plan := _plan(source, target, settings, video, span):
        target = plan.output
    else:
        video = replace(video, start=span[0], end=span[1])
        target = target or _beside(source, settings, codecs.default_suffix(source, video.codec))
    store = Store(folder_for(target, is_folder=os.path.isdir(source)))  # noqa: PTH112
    in_segments = not plan or len(plan.tasks) > 1 or cluster is not None
    # An unfinished job knows which of the outputs are its own, and checks the rest.
    may_exist = overwrite or (in_segments and (resume or os.path.isdir(store.folder)))  # noqa: PTH112
    if plan:
        plan.check_outputs(model_files, overwrite=may_exist)
    else:
        guides = [path for path in settings.sources.values() if isinstance(path, Path)]
        check_outputs([target], [source, *guides, *model_files], overwrite=may_exist)
    if resume and in_segments:
        settings, model = _continued(plan.settings if plan else settings, model, store)
        plan = plan and replace(plan, settings=settings)
    setup = Setup(
        model=as_model(model) if settings.renders else None,
        upscaler=as_upscaler(upscaler) if settings.upscaling else None,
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
    scale = settings.controls.scale if settings.renders else None
    return Result(output=target, **vars(ran), scale=scale, frames=written.frames, seconds=seconds)
