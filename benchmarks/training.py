"""Makes the figures of the training kernels in docs/performance.md, on one thread."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from relume.backends.torch.renderer import Network
from relume.bench import best_seconds
from relume.models.renderer.layout import INPUT_CHANNELS
from relume.training.config import LAYOUTS, RECIPES
from relume.training.fused.native import FusedBlock
from relume.training.runtime import tuned_cpu
from relume.training.tasks.renderer_parameters import trainable_network


def both_passes(network: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
    torch.autograd.backward(network(inputs).square().mean())


def main() -> None:
    torch.set_num_threads(1)
    recipe, layout = RECIPES["default"], LAYOUTS["default"]
    inputs = 0.05 * torch.randn(recipe.batch, recipe.crop, recipe.crop, INPUT_CHANNELS)
    plain: Network = trainable_network(layout, None, fp8=False)
    networks: dict[str, Callable[[Tensor], Tensor]] = {
        "kernels": trainable_network(layout, None, fp8=False, module=FusedBlock),
        "PyTorch": plain,
    }
    if "--no-compile" not in sys.argv:
        networks["torch.compile"] = torch.compile(plain, dynamic=False)
    seconds = {
        name: best_seconds(functools.partial(both_passes, network, inputs), 4)
        for name, network in networks.items()
    }
    for name, taken in seconds.items():
        print(f"{name}: {taken:.2f} s, {taken / seconds['kernels']:.2f} times the kernels")


if __name__ == "__main__":
    with tuned_cpu():
        main()
