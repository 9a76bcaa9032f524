"""`relume render`"""

import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.cli.controls import ControlFlags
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


@Parameter(name="*", group="HDR and EXR", show_default=False)
@dataclass(frozen=True, kw_only=True)
class HdrFlags:
    """
    Args:
        layer: The EXR pass to render, such as ViewLayer.Combined. Found by name by default.
        exposure: Stops for the proxy that the network sees. Linear light is metered by default.
        primaries: Overrides the file's: rec709, p3, rec2020, acescg or aces2065.
        view: An OpenColorIO view to use as the proxy, such as AgX.
        display: The view's display. By default sRGB.
        ocio: The view's configuration. By default $OCIO, or else the built-in ACES.
    """

    layer: str | None = None
    exposure: float | None = None
    primaries: str | None = None
    view: str | None = None
    display: str | None = None
    ocio: str | None = None


def with_layout(words: list[str]) -> list[str]:
    """A bare --compare means `side`. Cyclopts's optional values would swallow the input."""
    return [
        "--compare=side" if word == "--compare" and following.startswith("-") else word
        for word, following in itertools.pairwise([*words, "-"])
    ]


def render(
    input: Path,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    model: str = "default",
    look: ControlFlags | None = None,
    guides: GuideFlags | None = None,
    hdr: HdrFlags | None = None,
    video: VideoFlags | None = None,
    compare: Annotated[str | None, _Quiet] = None,
    quality: Annotated[int | None, _Quiet] = None,
    device: str = "auto",
    backend: str = "auto",
    precision: Annotated[str | None, _Quiet] = None,
    threads: options.Threads = None,
    overwrite: bool = False,
    resume: bool = False,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Render a picture, a video, a folder or a numbered sequence.

    Args:
        input: A picture, a video, a folder of pictures, or a pattern such as shot/f%04d.exr.
        output: Where to write. By default NAME.relume.EXT, beside the input.
        model: A shipped model's name, or any weights that `relume inspect` reads.
        compare: Write before and after in one picture: side (also with no value) or wipe.
        quality: For lossy formats: 1 to 100. 100 is lossless where the format can be.
        device: auto, cpu, or a PyTorch device such as cuda.
        backend: auto, native, triton or torch.
        precision: float, fp8, int8, exact or exact-blackwell. By default the model's own.
        overwrite: Replace the output if it exists.
        resume: Continue a video, sequence or folder that was interrupted.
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
    console.say(
        f"Wrote {result.output}: {result.frames} frame{'s' * (result.frames != 1)} in "
        f"{result.seconds:.1f} s ({result.model}, {result.backend}, {result.device})."
    )
    if as_json:
        print(json.dumps(asdict(result), default=str))
