"""How a job is to run, and how it did."""

from collections.abc import Callable
from dataclasses import dataclass

from relume.jobs.networks import Networks
from relume.jobs.settings import Settings
from relume.limits import check_seed, check_threads
from relume.models.renderer.model import RendererModel
from relume.models.upscaler.model import UpscalerModel
from relume.pipeline.renderer import Renderer
from relume.pipeline.upscaler import Upscaler

Progress = Callable[[int, int | None], None]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The arguments of `Renderer` and `Upscaler`. They can be pickled."""

    model: RendererModel | None
    upscaler: UpscalerModel | None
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

    @property
    def name(self) -> str:
        return "+".join(model.name for model in (self.model, self.upscaler) if model)

    def networks(self, settings: Settings) -> Networks:
        renderer = upscaler = None
        device, backend, threads = self.device, self.backend, self.threads
        if self.model:
            renderer = Renderer(
                self.model,
                device=device,
                backend=backend,
                precision=self.precision,
                threads=threads,
                seed=self.seed,
            )
            backend = "auto" if backend == "triton" else backend  # which only renders
        if self.upscaler and settings.upscaling:
            factor = settings.upscaling.factor
            upscaler = Upscaler(
                self.upscaler, factor=factor, device=device, backend=backend, threads=threads
            )
        return Networks(renderer, upscaler)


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
    def by(cls, networks: Networks) -> "Ran":
        """The renderer's comes first where the two differ, as in "triton+native"."""
        facts = [
            (each.model_name, each.engine.backend, each.engine.device, each.engine.precision)
            for each in networks.present
        ]
        model, backend, device, precision = (
            "+".join(dict.fromkeys(values)) for values in zip(*facts, strict=True)
        )
        return cls(model=model, backend=backend, device=device, precision=precision)

    @classmethod
    def by_all(cls, workers: list["Ran"]) -> "Ran":
        """Where they differ, such as "cpu+cuda"."""
        names = vars(workers[0])
        return cls(**{n: "+".join(sorted({vars(ran)[n] for ran in workers})) for n in names})
