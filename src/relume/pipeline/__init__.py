"""Stages: each takes a stream's frames through one network, and keeps its temporal state."""

from relume.errors import RelumeError
from relume.models.base import Model
from relume.models.upscaler.model import UpscalerModel
from relume.pipeline.renderer import Renderer
from relume.pipeline.stage import Stage
from relume.pipeline.upscaler import Upscaler


def create_stage(
    model: Model,
    *,
    device: str = "auto",
    backend: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
) -> Stage:
    """The stage that runs a model of any kind, with its own options at their defaults."""
    if not isinstance(model, UpscalerModel):
        return Renderer(model, device=device, backend=backend, precision=precision, threads=threads)
    if precision not in (None, model.precision):
        raise RelumeError(f"The upscaler has no precision {precision!r}. Leave it out.")
    return Upscaler(model, device=device, backend=backend, threads=threads)
