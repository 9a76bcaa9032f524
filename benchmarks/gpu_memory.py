"""Counts the tensors that the Triton engine would hold on a GPU, without one.

A renderer runs on CPU tensors of that GPU's types, with its kernels left out.
"""

import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import relume
from relume.backends.triton import engine, tuning
from relume.backends.triton.launch import TESTED, Launch
from relume.bench import model_for

HEIGHT, WIDTH = 2160, 3840


class Counter(TorchDispatchMode):
    """The bytes of all the storage that operations made and that still lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def count(model: relume.Model, target: str) -> None:
    frame, motion = torch.zeros(HEIGHT, WIDTH, 3, dtype=torch.uint8), torch.zeros(HEIGHT, WIDTH, 2)
    with (
        mock.patch.object(engine, "target_of", lambda _: TESTED[target]),
        mock.patch.object(tuning, "remembered", lambda options, _: dict.fromkeys(options)),
        mock.patch.object(Launch, "run", lambda *_: None),
        # With no kernel to fill them, images would differ at random, as they do at a cut.
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        Counter() as counter,
    ):
        renderer, peaks = relume.Renderer(model, backend="triton", device="cpu"), []
        for _ in range(2):
            counter.peak = 0
            renderer.render(frame, motion=motion, controls=relume.Controls(scale=1))
            peaks.append(counter.peak / 1e6)
    print(f"{model.name}, {target}: {peaks[0]:.0f} MB for a still, {peaks[1]:.0f} MB with history")


if __name__ == "__main__":
    print(f"At {WIDTH}x{HEIGHT}, with the weights, the 8-bit frame, its motion and the result:")
    for name, target in (("default", "sm_90"), ("nvidia-71", "sm_90"), ("nvidia-71", "sm_80")):
        count(model_for(name), target)
