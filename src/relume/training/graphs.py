"""Training steps as CUDA graphs. Python takes longer to launch a step than a GPU to run it."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from relume.errors import RelumeError, first_line

_WARM_UPS = 3  # steps that compile kernels and make the optimisers' state

Tensors = dict[str, Tensor]
Result = tuple[Tensors, Tensor]
Step = Callable[[list[Tensors], Tensor, int | None], Result]
"""From frames, the pictures before them and `Recipe.smaller`, to the terms and the new pictures."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass
class _Kind:
    """Steps that have the same shapes, and so share their inputs' memory and a graph."""

    frames: list[Tensors]
    past: Tensor
    runs: int = 0
    capturable: bool = False
    captured: tuple[torch.cuda.CUDAGraph, Result] | None = None


class Graphs:
    """`step`, which is run as it is at first, then captured once for each kind, and replayed.

    It must keep all that changes between steps in tensors. Graphs share one pool of memory, so
    any replay may overwrite any graph's results, and the caller gets copies.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._kinds: dict[object, _Kind] = {}

    def __call__(self, frames: list[Tensors], past: Tensor, smaller: int | None) -> Result:
        key = past.shape, smaller, *(tuple(crops) for crops in frames)
        if key not in self._kinds:
            inputs = [{name: torch.empty_like(t) for name, t in crops.items()} for crops in frames]
            self._kinds[key] = _Kind(inputs, torch.empty_like(past))
        kind = self._kinds[key]
        kind.past.copy_(past)
        for own, crops in zip(kind.frames, frames, strict=True):
            for name, tensor in crops.items():
                own[name].copy_(tensor)
        if kind.capturable:
            kind.captured = kind.captured or self._capture(kind, smaller)
            graph, (terms, pictures) = kind.captured
            graph.replay()
        else:
            terms, pictures = self._run(kind, smaller)
        return {name: term.clone() for name, term in terms.items()}, pictures.clone()

    def _run(self, kind: _Kind, smaller: int | None) -> Result:
        """On the stream that will be captured, since autograd remembers streams."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        kind.runs += 1
        with torch.cuda.stream(self._stream):
            if kind.runs == _WARM_UPS:
                result = self._watched(kind, smaller)
            else:
                result = self._step(kind.frames, kind.past, smaller)
        callers.wait_stream(self._stream)
        return result

    def _watched(self, kind: _Kind, smaller: int | None) -> Result:
        """A capture that fails cannot be undone, so first see if the step waits for the GPU."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._step(kind.frames, kind.past, smaller)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [one for one in caught if "called a synchronizing" in str(one.message)]
        if waits:
            logging.getLogger("relume").warning(
                "Steps cannot be CUDA graphs, and will be slower: %s:%d waits for the GPU.",
                waits[0].filename,
                waits[0].lineno,
            )
        kind.capturable = not waits
        return result

    def _capture(self, kind: _Kind, smaller: int | None) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = self._step(kind.frames, kind.past, smaller)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RelumeError(
                f"A step could not be captured as a CUDA graph ({first_line(error)}). Pass --eager."
            ) from error
        return graph, result
