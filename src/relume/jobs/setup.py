"""How a job is to run, and how it did."""

from collections.abc import Callable
from dataclasses import dataclass

from relume.frame.renderer import Renderer
from relume.limits import check_seed, check_threads
from relume.weights.model import Model

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The arguments of `Renderer`. They can be pickled."""

    model: Model
    device: str
    backend: str
    precision: str | None
    threads: int | None
    seed: int

    def __post_init__(self) -> None:
        """A cluster's workers make the renderers, long after these are first used."""
        check_seed(self.seed)
        if self.threads is not None:
            check_threads(self.threads)

    def renderer(self) -> Renderer:
        return Renderer(**vars(self))


@dataclass(frozen=True, kw_only=True)
class How:
    """The arguments of `render_file` that say how to work, and not what to make."""

    setup: Setup
    resume: bool
    overwrite: bool
    cluster: str | None
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class Ran:
    model: str
    backend: str
    device: str
    precision: str

    @classmethod
    def by(cls, renderer: Renderer) -> "Ran":
        engine = renderer.engine
        return cls(
            model=renderer.model_name,
            backend=engine.backend,
            device=engine.device,
            precision=engine.precision,
        )

    @classmethod
    def by_all(cls, workers: list["Ran"]) -> "Ran":
        """Where they differ, such as "cpu+cuda"."""
        names = vars(workers[0])
        return cls(**{n: "+".join(sorted({vars(ran)[n] for ran in workers})) for n in names})
