"""Everything but the model that decides a job's pixels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from relume.errors import RelumeError
from relume.frame.controls import Controls
from relume.media import compare as layouts
from relume.media.display import Viewing
from relume.media.patterns import Pattern

MOTIONS = ("auto", "estimate", "none")
Source = Path | Pattern  # one file for all frames, or one for each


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

    def __post_init__(self) -> None:
        if not isinstance(self.controls, Controls):
            raise RelumeError(f"controls is {self.controls!r:.60}. Give a relume.Controls.")
        if not isinstance(self.motion, Pattern) and self.motion not in MOTIONS:
            raise RelumeError(
                f"motion is {self.motion!r}. Choose from {', '.join(MOTIONS)}, or give a numbered "
                "pattern of .flo or .exr files, such as flow/f%04d.flo."
            )
        layouts.check(self.compare)

    @property
    def sources(self) -> dict[str, Source]:
        """The files that are read beside the input, by the name of their option."""
        given = {name: vars(self)[name] for name in ("motion", "mask", "ui", "backbuffer")}
        return {name: value for name, value in given.items() if isinstance(value, Path | Pattern)}

    @property
    def estimation(self) -> Literal["estimate"] | None:
        """`Renderer.render`'s motion, where none is supplied."""
        return None if self.motion == "none" else "estimate"

    def check_unnumbered(self, source: Path) -> None:
        for name, value in self.sources.items():
            if isinstance(value, Pattern):
                raise RelumeError(
                    f"--{name} is the numbered pattern {value}, but {source} is no numbered "
                    "sequence. Give the input as one, such as shot/f%04d.png."
                )
