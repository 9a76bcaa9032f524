"""The models that the page may choose from. It never names a path of its own."""

from collections.abc import Sequence
from typing import TypedDict

from relume.errors import RelumeError
from relume.models.registry import as_model, shipped_models
from relume.models.renderer.model import RendererModel


class EngineOptions(TypedDict):
    device: str
    backend: str
    precision: str | None
    threads: int | None


def _as_listed(source: str) -> str:
    """A shipped model has two names, and is listed by the shorter."""
    shipped = shipped_models(RendererModel)
    same = (name for name, path in shipped.items() if path == shipped.get(source))
    return min(same, key=len, default=source)


class Models:
    """Those given, and then the shipped ones, each under what `--model` takes for it."""

    def __init__(self, given: Sequence[str], options: EngineOptions) -> None:
        sources = dict.fromkeys(
            map(_as_listed, [*given, "default", *sorted(shipped_models(RendererModel))])
        )
        self.loaded = {source: as_model(source) for source in sources}
        self.options = options

    def __getitem__(self, source: str) -> RendererModel:
        if source not in self.loaded:
            raise RelumeError(
                f"The studio has no model {source!r:.80}. Start it with --model to add one."
            )
        return self.loaded[source]
