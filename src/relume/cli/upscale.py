"""`relume upscale`"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.cli.job_flags import HdrFlags, SequenceFlags, report
from relume.cli.video_flags import VideoFlags
from relume.jobs.upscale import upscale_file


@Parameter(name="*", group="Motion", show_default=False)
@dataclass(frozen=True, kw_only=True)
class MotionFlags:
    """
    Args:
        motion: auto (the default: an EXR's own pass, or else optical flow), estimate, none (each
            frame by itself), or a pattern of .flo, .exr or .npy files.
        motion_scale: X Y: multiplies supplied motion. A negative number flips an axis.
    """

    motion: str = "auto"
    motion_scale: tuple[float, float] = (1, 1)


def upscale(
    input: options.Input,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    factor: float = 2,
    model: str = "upscaler",
    motion: MotionFlags | None = None,
    sequence: SequenceFlags | None = None,
    hdr: HdrFlags | None = None,
    video: VideoFlags | None = None,
    compare: options.Compare = None,
    quality: options.Quality = None,
    device: str = "auto",
    backend: str = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Enlarge a picture, a video, a folder or a numbered sequence.

    Args:
        output: Where to write. By default beside the input, such as NAME.2x.EXT.
        factor: How many times larger each side becomes, 1 to 3.
        model: A shipped upscaler's name, or a file that `relume train` made from clips.
        device: auto (the CPU), cpu, or a PyTorch device such as cuda.
        backend: auto, native or torch.
    """
    with console.progress("Frames") as progress:
        result = upscale_file(
            input,
            output,
            factor=factor,
            model=model,
            **asdict(motion or MotionFlags()),
            **asdict(sequence or SequenceFlags()),
            **asdict(hdr or HdrFlags()),
            **asdict(video or VideoFlags()),
            compare=compare,
            quality=quality,
            device=device,
            backend=backend,
            threads=threads,
            overwrite=overwrite,
            resume=resume,
            cluster=cluster,
            progress=progress,
        )
    report(result, as_json=as_json)
