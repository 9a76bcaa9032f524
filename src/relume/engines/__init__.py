"""Engines run the network. `create_engine` chooses one."""

import os
from typing import cast

from relume.engines.base import Engine
from relume.engines.choice import best_engine
from relume.engines.cores import usable_cores
from relume.errors import RelumeError
from relume.limits import check_threads
from relume.weights.load import load_model
from relume.weights.model import PRECISIONS, Model, Precision

ModelSource = Model | str | os.PathLike[str]
_BACKENDS = ("auto", "native", "torch", "triton")
EXACT_PRECISIONS = ("exact", "exact-blackwell")  # as an RTX 40 sums, and as an RTX 50 does
_NATIVE_PRECISIONS = ("int8", *EXACT_PRECISIONS)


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
    """Prepare a model to run. By default: on the fastest engine here, in its own precision."""
    if backend not in _BACKENDS:
        raise RelumeError(f"There is no backend {backend!r}. Choose from {', '.join(_BACKENDS)}.")
    if precision not in (None, *PRECISIONS, *_NATIVE_PRECISIONS):
        choices = ", ".join((*PRECISIONS, *_NATIVE_PRECISIONS))
        raise RelumeError(f"There is no precision {precision!r}. Choose from {choices}.")
    threads = usable_cores() if threads is None else threads
    check_threads(threads)
    device = str(device)  # it may be a torch.device
    if backend == "native" and device not in ("auto", "cpu"):
        raise RelumeError(f"The native backend runs on the CPU. For {device!r}, choose 'torch'.")
    if precision in _NATIVE_PRECISIONS:
        if backend not in ("auto", "native") or device not in ("auto", "cpu"):
            raise RelumeError(
                f"Only the native backend has {precision} precision, on the CPU. Leave the backend "
                "and device out, or choose float or fp8."
            )
        if precision == "int8":
            from relume.engines.native.engine import NativeEngine

            return NativeEngine(as_model(model), precision, threads)
        from relume.engines.exact.engine import ExactEngine

        return ExactEngine(as_model(model), precision, threads)
    model = as_model(model)
    return best_engine(
        model, cast(Precision, precision or model.precision), threads, backend, device
    )
