"""`relume render`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.cli.controls import ControlFlags
from relume.cli.video_flags import VideoFlags
from relume.jobs.render import render_file


def render(
    input: Path,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    model: str = "default",
    look: ControlFlags | None = None,
    motion: str = "auto",
    video: VideoFlags | None = None,
    quality: Annotated[int | None, Parameter(show_default=False)] = None,
    seed: int = 0,
    device: str = "auto",
    backend: str = "auto",
    precision: Annotated[str | None, Parameter(show_default=False)] = None,
    threads: options.Threads = None,
    overwrite: bool = False,
    as_json: options.Json = False,
) -> None:
    """Render a picture or a video.

    Args:
        input: A PNG, a JPEG or a video.
        output: Where to write. By default NAME.relume.EXT, beside the input.
        model: A shipped model's name, or a file: .safetensors, NVIDIA's DLL or its resource.
        motion: For video: auto or estimate (optical flow), or none (no history).
        quality: For lossy formats: 1 to 100. 100 is lossless where the format can be.
        seed: Seeds the network's noise.
        device: auto, cpu, or a PyTorch device such as cuda.
        backend: auto, native or torch.
        precision: float or fp8. By default what the model was trained for.
        overwrite: Replace the output if it exists.
    """
    with console.progress("Frames") as progress:
        result = render_file(
            input,
            output,
            controls=(look or ControlFlags()).controls(),
            model=model,
            motion=motion,
            **asdict(video or VideoFlags()),
            quality=quality,
            seed=seed,
            device=device,
            backend=backend,
            precision=precision,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
        )
    console.say(
        f"Wrote {result.output}: {result.frames} frame{'s' * (result.frames != 1)} in "
        f"{result.seconds:.1f} s ({result.model}, {result.backend}, {result.device})."
    )
    if as_json:
        print(json.dumps(asdict(result), default=str))
