"""Engines run the network. `create_engine` chooses one."""

import os

from relume.engines.base import Engine
from relume.engines.cores import usable_cores
from relume.errors import RelumeError, require
from relume.limits import MAX_THREADS
from relume.weights.load import load_model
from relume.weights.model import PRECISIONS, Model

ModelSource = Model | str | os.PathLike[str]
_BACKENDS = ("auto", "native", "torch")


def as_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def create_engine(
    model: ModelSource = "default",
    *,
    backend: str = "auto",
    device: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
) -> Engine:
    """Prepare a model to run. By default: natively, in its own precision, on all cores."""
    if backend not in _BACKENDS:
        raise RelumeError(f"There is no backend {backend!r}. Choose from {', '.join(_BACKENDS)}.")
    if precision is not None and precision not in PRECISIONS:
        raise RelumeError(f"There is no precision {precision!r}. Choose {' or '.join(PRECISIONS)}.")
    threads = usable_cores() if threads is None else threads
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise RelumeError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
    device = "cpu" if device == "auto" else device
    if backend == "native" and device != "cpu":
        raise RelumeError(f"The native backend runs on the CPU. For {device!r}, choose 'torch'.")
    model = as_model(model)
    if backend == "torch" or device != "cpu":
        require("torch", "torch")
        from relume.engines.torch.engine import TorchEngine

        return TorchEngine(model, precision or model.precision, threads, device)
    from relume.engines.native.engine import NativeEngine

    return NativeEngine(model, precision or model.precision, threads)
