"""The reference's costliest operations as native kernels with gradients, for training on a CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.backends.torch.upscaler_ops import Operations
from relume.training.fused import _operations as native

_TAP = 16  # floats


class _Call(NamedTuple):
    kernel: Callable[..., None]
    shape: tuple[int, ...]  # of the result
    differentiable: int = 1  # the number of leading inputs that get gradients
    extra: tuple[int, ...] = ()


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *inputs: Tensor) -> Tensor:
        context.call, context.arrays = call, [x.detach().contiguous().numpy() for x in inputs]
        result = inputs[0].new_empty(call.shape)
        call.kernel(context.arrays, result.numpy(), [], *call.extra)
        return result

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        call, arrays = context.call, context.arrays
        gradients = [upstream.new_zeros(x.shape) for x in arrays[: call.differentiable]]
        sums = [gradient.numpy() for gradient in gradients]
        call.kernel(arrays, upstream.contiguous().numpy(), sums, *call.extra)
        return None, *gradients, *[None] * (len(arrays) - len(gradients))


_run: Callable[..., Tensor] = _Kernel.apply


def _activate(z: Tensor) -> Tensor:
    return _run(_Call(native.activate, z.shape), z)


def _attend(queries: Tensor, values: Tensor, table: Tensor, shifts: tuple[int, int]) -> Tensor:
    return _run(_Call(native.attend, values.shape, 3, shifts), queries, values, table)


def _gaussian(values: Tensor, exponents: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    def first_taps(at: Tensor) -> Tensor:
        first = (at - 0.5).floor() - 1
        return torch.stack([first, first + 0.5 - at], 2).float()

    batch, count = values.shape[:2]
    taps = torch.cat([F.pad(exponents, (0, 0, 0, 0, 0, 1)), values], 1).permute(0, 2, 3, 1)
    call = _Call(native.gaussian, (batch, count + 1, y.shape[1], x.shape[1]))
    result = _run(call, F.pad(taps, (0, _TAP - 4 - count)), first_taps(x), first_taps(y))
    filtered, total = result.split([count, 1], 1)
    return filtered, total


def _catmull_rom(picture: Tensor, at: Tensor) -> Tensor:
    pixels = torch.stack([*picture.unbind(1), torch.zeros_like(picture[:, 0])], 3)
    return _run(_Call(native.catmull_rom, picture.shape), pixels, at)


def _reduce(picture: Tensor) -> Tensor:
    for _ in range(2):
        batch, channels, height, width = picture.shape
        picture = _run(_Call(native.reduce, (batch, channels, width // 3 * 2, height)), picture)
    return picture


FUSED = Operations(_activate, _attend, _gaussian, _catmull_rom, _reduce)
