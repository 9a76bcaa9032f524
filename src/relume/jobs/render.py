"""Rendering one file into another."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from relume.engines import ModelSource
from relume.errors import RelumeError
from relume.files import atomic_write, check_output
from relume.frame.controls import Controls
from relume.frame.renderer import Renderer
from relume.jobs.video_options import VideoOptions
from relume.media import codecs, images

_MOTIONS: dict[str, Literal["estimate"] | None] = {
    "auto": "estimate",
    "estimate": "estimate",
    "none": None,
}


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


def _first_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise RelumeError(f"{path} is a folder. Give one PNG, JPEG or video file.")
        if path.exists() and not path.is_file():
            raise RelumeError(f"{path} is not a regular file. Save the stream to a file first.")
        with path.open("rb") as file:
            return file.read(16)
    except OSError as error:
        raise RelumeError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _output_path(source: Path, output: str | os.PathLike[str] | None, is_image: bool) -> Path:
    if output is not None:
        return Path(output)
    known, fallback = (images.FORMATS, ".png") if is_image else (codecs.CONTAINERS, ".mkv")
    suffix = source.suffix if source.suffix.lower() in known else fallback
    return source.with_name(f"{source.stem}.relume{suffix}")


def render_file(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    controls: Controls | None = None,
    model: ModelSource = "default",
    motion: str = "auto",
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
    progress: Callable[[int, int | None], None] | None = None,
) -> Result:
    """Render a PNG, a JPEG or a video, as `relume render` does.

    Without `output`, the result goes beside the input as NAME.relume.EXT. For a video, `progress`
    is called with the frames done and the total, if known. What the output cannot keep is logged as
    a warning to the logger "relume".
    """
    started, source = time.perf_counter(), Path(input)
    if motion not in _MOTIONS:
        raise RelumeError(f"motion is {motion!r}. Choose from {', '.join(_MOTIONS)}.")
    is_image = images.is_image(_first_bytes(source))
    target = _output_path(source, output, is_image)
    check_output(target, overwrite=overwrite)
    if os.path.exists(target) and target.samefile(source):  # noqa: PTH110
        raise RelumeError(
            f"The output {target} is the input, which would be lost. Choose another name."
        )
    prepare = functools.partial(
        Renderer,
        model,
        device=device,
        backend=backend,
        precision=precision,
        threads=threads,
        seed=seed,
    )
    if is_image:
        if target.suffix.lower() not in images.FORMATS:
            raise RelumeError(
                f"The input is a picture, which cannot be written as {target.name}. "
                f"End the output's name in one of {', '.join(images.FORMATS)}."
            )
        if codec is not None:
            raise RelumeError(f"A codec is for video, but {source} is a picture. Leave it out.")
        picture, renderer, frames = images.read(source), prepare(), 1
        with atomic_write(target, overwrite=overwrite) as partial:
            pixels = renderer.render(picture.pixels, controls=controls)
            partial.write_bytes(images.encode(pixels, picture, target.suffix))
    else:
        from relume.jobs.video import render_clip  # PyAV is slow to import

        renderer = prepare()
        render = functools.partial(renderer.render, controls=controls, motion=_MOTIONS[motion])
        frames = render_clip(
            source,
            target,
            VideoOptions(
                codec=codec, quality=quality, start=start, end=end, deinterlace=deinterlace
            ),
            lambda *_: render,
            overwrite=overwrite,
            progress=progress or (lambda *_: None),
        )
    engine = renderer.engine
    return Result(
        output=target,
        model=renderer.model_name,
        backend=engine.backend,
        device=engine.device,
        precision=engine.precision,
        frames=frames,
        seconds=time.perf_counter() - started,
    )
