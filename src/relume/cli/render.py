"""`relume render`"""

import itertools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.cli.controls import ControlFlags
from relume.cli.job_flags import HdrFlags, SequenceFlags, report
from relume.cli.video_flags import VideoFlags
from relume.jobs.render import render_file

_Quiet = Parameter(show_default=False)


@Parameter(name="*", group="Guides", show_default=False)
@dataclass(frozen=True, kw_only=True)
class GuideFlags:
    """
    Args:
        motion: auto (the default: an EXR's own pass, or else optical flow), estimate, none (no
            history), or a pattern of .flo or .exr files.
        mask: A picture that scales the edit: red intensity, green tone, blue structure. For a
            sequence it may be a pattern, as may the next two.
        ui: The game's interface with alpha, or its opacity. The edit fades under it.
        backbuffer: The finished frame, where the input is the scene without the interface.
    """

    motion: str = "auto"
    mask: str | None = None
    ui: str | None = None
    backbuffer: str | None = None


def with_layout(words: list[str]) -> list[str]:
    """A bare --compare means `side`. Cyclopts's optional values would swallow the input."""
    return [
        "--compare=side" if word == "--compare" and following.startswith("-") else word
        for word, following in itertools.pairwise([*words, "-"])
    ]


def render(
    input: options.Input,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    model: str = "default",
    look: ControlFlags | None = None,
    guides: GuideFlags | None = None,
    hdr: HdrFlags | None = None,
    video: VideoFlags | None = None,
    upscale: Annotated[float | None, _Quiet] = None,
    upscaler: str = "upscaler",
    sequence: SequenceFlags | None = None,
    compare: options.Compare = None,
    quality: options.Quality = None,
    device: str = "auto",
    backend: str = "auto",
    precision: Annotated[str | None, _Quiet] = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Render a picture, a video, a folder or a numbered sequence.

    Args:
        output: Where to write. By default NAME.relume.EXT, beside the input.
        model: A shipped model's name, or any weights that `relume inspect` reads.
        upscale: Then enlarge each frame by this factor, 1 to 3, as `relume upscale` does.
        upscaler: The model for that.
        device: auto, cpu, or a PyTorch device such as cuda.
        backend: auto, native, triton or torch.
        precision: float, fp8, int8, exact or exact-blackwell. By default the model's own.
    """
    with console.progress("Frames") as progress:
        result = render_file(
            input,
            output,
            controls=(look or ControlFlags()).controls(),
            model=model,
            **asdict(guides or GuideFlags()),
            **asdict(hdr or HdrFlags()),
            **asdict(video or VideoFlags()),
            upscale=upscale,
            upscaler=upscaler,
            **asdict(sequence or SequenceFlags()),
            compare=compare,
            quality=quality,
            device=device,
            backend=backend,
            precision=precision,
            threads=threads,
            overwrite=overwrite,
            resume=resume,
            cluster=cluster,
            progress=progress,
        )
    report(result, as_json=as_json)
