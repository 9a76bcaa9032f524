"""Any model as a PyTorch module."""

from typing import TYPE_CHECKING

from relume.engines import ModelSource, as_model
from relume.errors import RelumeError, require
from relume.weights.model import PRECISIONS

if TYPE_CHECKING:
    import torch


def to_module(model: ModelSource = "default", *, precision: str | None = None) -> "torch.nn.Module":
    """The model as a differentiable module, from lanes [B, Fh, Fw, 16] to the head [B, Fh, Fw, 4].

    It has its own copy of the weights. In fp8, gradients pass straight through each rounding.
    """
    if precision is not None and precision not in PRECISIONS:
        raise RelumeError(f"precision is {precision!r}. Choose {' or '.join(PRECISIONS)}.")
    require("torch", "torch")
    from relume.engines.torch.network import Network

    model = as_model(model)
    return Network.from_model(model, precision or model.precision)
