"""`relume render`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.frame.controls import Controls
from relume.jobs.render import render_file


def render(
    input: Path,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    model: str = "default",
    intensity: float = 1.0,
    tone: float = 1.0,
    structure: float = 1.0,
    motion: str = "auto",
    codec: Annotated[str | None, Parameter(show_default=False)] = None,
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
        intensity: Strength of the whole edit, 0 to 2.
        tone: Strength of broad light and shade, 0 to 1.
        structure: Strength of fine relief, 0 to 1.
        motion: For video: auto or estimate (optical flow), or none (no history).
        codec: For video: h264, hevc, vp9 or ffv1. By default h264, and vp9 in .webm.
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
            controls=Controls(intensity=intensity, tone=tone, structure=structure),
            model=model,
            motion=motion,
            codec=codec,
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
