"""A block's weights on the device, in the types and the order that the kernels read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relume.engines.triton.targets import Target
from relume.errors import RelumeError
from relume.network.plan import FP8_MATRICES, Block
from relume.weights.model import Model, Precision

_HALVES = frozenset({"adapter", "head", "prior"})


class Weights(NamedTuple):
    """A kernel's argument. Those that `Block.shapes` does not list are None."""

    adapter: Tensor | None = None
    up: Tensor | None = None
    up_scale: Tensor | None = None
    skip_scale: Tensor | None = None
    w0: Tensor | None = None
    w1: Tensor | None = None
    w2: Tensor | None = None
    w3: Tensor | None = None
    ffn_skip: Tensor | None = None
    qkv: Tensor | None = None
    head_scale: Tensor | None = None
    prior: Tensor | None = None
    projection: Tensor | None = None
    attention_skip: Tensor | None = None
    down: Tensor | None = None
    head: Tensor | None = None

    def only(self, *names: str) -> "Weights":
        """The rest would make a kernel be compiled again for each block that differs in them."""
        return Weights(**{name: getattr(self, name) for name in names})


def type_of(parameter: str, target: Target, precision: Precision) -> torch.dtype:
    if parameter in FP8_MATRICES:
        return target.operand(precision)
    return target.half if parameter in _HALVES else torch.float32


def to_operands(values: Tensor, dtype: torch.dtype) -> Tensor:
    """See `narrow` in the kernels for the factor."""
    return (values / 2 if dtype == torch.float8_e4m3fnuz else values).to(dtype)


def from_operands(operands: Tensor) -> Tensor:
    return operands.float() * (2 if operands.dtype == torch.float8_e4m3fnuz else 1)


def pack_block(
    model: Model, block: Block, precision: Precision, target: Target, place: torch.device
) -> Weights:
    packed = {}
    for name, values in model.block_weights(block, precision).items():
        dtype = type_of(name, target, precision)
        if dtype == torch.float16 and np.abs(values).max() > torch.finfo(dtype).max:
            raise RelumeError(
                f"Tensor {block.key(name)} of {model.name} has values too large for the triton "
                "backend, which works in FP16. Choose the torch backend."
            )
        tensor = torch.tensor(values, device=place)
        if name == "prior":  # from slots that go quadrant by quadrant to slots that go by rows
            slots = torch.arange(64, device=place).view(2, 2, 4, 4).transpose(1, 2).flatten()
            tensor = tensor[:, slots[:, None], slots].contiguous()
        elif tensor.ndim > 1:
            tensor = tensor.mT.contiguous()  # the matrices of all branches so lie side by side
        packed[name] = to_operands(tensor, dtype)
    return Weights(**packed)
