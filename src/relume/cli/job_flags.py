"""What `relume render` and `relume upscale` share."""

import json
from dataclasses import asdict, dataclass

from cyclopts import Parameter

from relume.cli import console
from relume.jobs.dispatch import Result


@Parameter(name="*", group="HDR and EXR", show_default=False)
@dataclass(frozen=True, kw_only=True)
class HdrFlags:
    """
    Args:
        layer: The EXR's colour pass, such as ViewLayer.Combined. Found by name by default.
        exposure: Stops for the tone-mapped proxy, which the renderer sees, and which a format
            without HDR gets. Linear light is metered by default.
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


@Parameter(name="*", group="Upscaling a sequence", show_default=False)
@dataclass(frozen=True, kw_only=True)
class SequenceFlags:
    """
    Args:
        jitter: auto (the default: jitter.csv beside the frames, if there is one), none, or a
            table with the columns frame, x and y.
        jitter_scale: X Y: multiplies the jitter. A negative number flips an axis.
        depth: auto (the default: an EXR's own pass), none, or a pattern of .exr or .npy files or
            grey pictures.
        reversed_depth: The depth is larger where nearer.
    """

    jitter: str = "auto"
    jitter_scale: tuple[float, float] = (1, 1)
    depth: str = "auto"
    reversed_depth: bool = False


def report(result: Result, *, as_json: bool) -> None:
    console.say(
        f"Wrote {result.output}: {result.frames} frame{'s' * (result.frames != 1)} in "
        f"{result.seconds:.1f} s ({result.model}, {result.backend}, {result.device})."
    )
    if as_json:
        print(json.dumps(asdict(result), default=str))
