"""Everything but the model that decides a job's pixels."""

import math
import numbers
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from relume.errors import RelumeError
from relume.jobs.names import Name, Source, choice_of, path_of
from relume.media import compare as layouts
from relume.media.display import Viewing
from relume.media.patterns import Pattern
from relume.pipeline.controls import Controls
from relume.pipeline.upscaler import checked_factor, enlarged

MOTIONS = ("auto", "estimate", "none")
_WORDS = ("auto", "none")  # for jitter and depth


@dataclass(frozen=True, kw_only=True)
class Upscaling:
    """The arguments of `upscale_file` that have these names."""

    factor: float
    jitter: str | Path = "auto"
    jitter_scale: tuple[float, float] = (1.0, 1.0)
    depth: str | Pattern = "auto"
    reversed_depth: bool = False

    @classmethod
    def of(
        cls, factor: object, jitter: Name, scale: object, depth: Name, reversed_depth: bool
    ) -> "Upscaling":
        pair = list(scale) if isinstance(scale, list | tuple) else []
        if len(pair) != 2 or not all(
            isinstance(n, numbers.Real) and math.isfinite(n) for n in pair
        ):
            raise RelumeError(f"jitter_scale is {scale!r:.60}. Give two numbers, across and down.")
        if isinstance(depths := choice_of("depth", depth), str) and depths not in _WORDS:
            raise RelumeError(
                f"depth is {depths!r}. Choose auto or none, or give a numbered pattern of files, "
                "such as depth/f%04d.exr."
            )
        path = path_of("jitter", jitter)
        return cls(
            factor=checked_factor(factor),
            jitter=os.fspath(jitter) if jitter in _WORDS else path,
            jitter_scale=(float(pair[0]), float(pair[1])),
            depth=depths,
            reversed_depth=bool(reversed_depth),
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `render_file` that have these names. They can be pickled."""

    controls: Controls = field(default_factory=Controls)
    motion: str | Pattern = "auto"
    mask: Source | None = None
    ui: Source | None = None
    backbuffer: Source | None = None
    layer: str | None = None
    viewing: Viewing = field(default_factory=Viewing)
    compare: str | None = None
    quality: int | None = None
    renders: bool = True
    upscaling: Upscaling | None = None  # which comes after any rendering

    def __post_init__(self) -> None:
        if not isinstance(self.controls, Controls):
            raise RelumeError(f"controls is {self.controls!r:.60}. Give a relume.Controls.")
        if not isinstance(self.motion, Pattern) and self.motion not in MOTIONS:
            raise RelumeError(
                f"motion is {self.motion!r}. Choose from {', '.join(MOTIONS)}, or give a numbered "
                "pattern of .flo or .exr files, such as flow/f%04d.flo."
            )
        layouts.check(self.compare)
        if self.upscaling and self.controls.motion_rect is not None:
            raise RelumeError(
                "The upscaler needs motion for the whole frame. Leave out --motion-rect."
            )

    @property
    def tag(self) -> str:
        """What an output's name has before its suffix, by default."""
        return ".relume" * self.renders + (f".{self.upscaling.factor:g}x" if self.upscaling else "")

    def output_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Upright."""
        larger = enlarged(size, self.upscaling.factor) if self.upscaling else size
        return layouts.size(self.compare, *larger)

    @property
    def sources(self) -> dict[str, Source]:
        """The files that are read beside the input, by the name of their option."""
        given = {name: vars(self)[name] for name in ("motion", "mask", "ui", "backbuffer")}
        given |= vars(self.upscaling) if self.upscaling else {}
        return {name: value for name, value in given.items() if isinstance(value, Path | Pattern)}

    @property
    def estimation(self) -> Literal["estimate"] | None:
        """`Renderer.render`'s motion, where none is supplied."""
        return None if self.motion == "none" else "estimate"

    def check_unnumbered(self, source: Path) -> None:
        for name, value in self.sources.items():
            if isinstance(value, Pattern) or name == "jitter":
                kind = "numbered pattern" if isinstance(value, Pattern) else "table of frames"
                raise RelumeError(
                    f"--{name} is the {kind} {value}, but {source} is no numbered "
                    "sequence. Give the input as one, such as shot/f%04d.png."
                )
