"""Training steps as CUDA graphs. Python takes longer to launch a step than a GPU to run it."""

import logging
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from relume.errors import RelumeError, first_line

_WARM_UPS = 3  # steps that compile kernels and make the optimizers' state

Tensors = dict[str, Tensor]
Result = tuple[Tensors, Tensor]
Step = Callable[[list[Tensors], Tensor], Result]
"""From frames and the images before them, to the loss's terms and the new images."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass
class _Variant:
    """Steps that have the same shapes, and so share their inputs' memory and a graph."""

    frames: list[Tensors]
    previous: Tensor
    runs: int = 0
    capturable: bool = False
    captured: tuple[torch.cuda.CUDAGraph, Result] | None = None


class GraphRunner:
    """Runs each variant of a step eagerly at first, then captures it once, and replays it.

    A step must keep all that changes between steps in tensors. Graphs share one pool of memory, so
    any replay may overwrite any graph's results, and the caller gets copies.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._variants: dict[object, _Variant] = {}

    def run(self, step: Step, frames: list[Tensors], previous: Tensor, setting: Hashable) -> Result:
        """`setting` is what decides the operators of `step`, beside the shapes of its inputs."""
        key = previous.shape, setting, *(tuple(crops) for crops in frames)
        if key not in self._variants:
            inputs = [{name: torch.empty_like(t) for name, t in crops.items()} for crops in frames]
            self._variants[key] = _Variant(inputs, torch.empty_like(previous))
        variant = self._variants[key]
        variant.previous.copy_(previous)
        for own, crops in zip(variant.frames, frames, strict=True):
            for name, tensor in crops.items():
                own[name].copy_(tensor)
        if variant.capturable:
            variant.captured = variant.captured or self._capture(step, variant)
            graph, (terms, images) = variant.captured
            graph.replay()
        else:
            terms, images = self._run_eagerly(step, variant)
        return {name: term.clone() for name, term in terms.items()}, images.clone()

    def _run_eagerly(self, step: Step, variant: _Variant) -> Result:
        """On the stream that will be captured, since autograd remembers streams."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        variant.runs += 1
        with torch.cuda.stream(self._stream):
            if variant.runs == _WARM_UPS:
                result = self._run_checking_syncs(step, variant)
            else:
                result = step(variant.frames, variant.previous)
        callers.wait_stream(self._stream)
        return result

    def _run_checking_syncs(self, step: Step, variant: _Variant) -> Result:
        """A capture that fails cannot be undone, so first see if the step waits for the GPU."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = step(variant.frames, variant.previous)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [one for one in caught if "called a synchronizing" in str(one.message)]
        if waits:
            logging.getLogger("relume").warning(
                "Steps cannot be CUDA graphs, and will be slower: %s:%d waits for the GPU.",
                waits[0].filename,
                waits[0].lineno,
            )
        variant.capturable = not waits
        return result

    def _capture(self, step: Step, variant: _Variant) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = step(variant.frames, variant.previous)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RelumeError(
                f"A step could not be captured as a CUDA graph ({first_line(error)}). Pass --eager."
            ) from error
        return graph, result
