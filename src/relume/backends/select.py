"""Choosing an engine: the best that the request allows and that works here."""

import itertools
import logging
import subprocess
from typing import TYPE_CHECKING, cast

import numpy as np

from relume.backends.base import EXACT_PRECISIONS, Engine, UpscalerEngine
from relume.errors import RelumeError, first_line, require
from relume.limits import check_threads
from relume.models.base import PRECISIONS, Precision
from relume.models.registry import ModelSource, as_renderer
from relume.models.renderer.layout import INPUT_CHANNELS
from relume.models.renderer.model import RendererModel
from relume.models.upscaler.model import UpscalerModel
from relume.system import find_gpu, usable_cores

if TYPE_CHECKING:
    import torch


# Which engine runs: the best that the request allows and that works here.

_log = logging.getLogger("relume")


def _gpu() -> str | None:
    try:
        return find_gpu()
    except Exception as error:  # a broken install may raise anything on import
        _log.warning("PyTorch does not load, so no GPU is used: %s", first_line(error))
        return None


def _options(backend: str, device: str) -> list[tuple[str, str]]:
    """Backends and devices, the best first."""
    devices = [device]
    if device == "auto":
        gpu = None if backend == "native" else _gpu()
        devices = ["cpu"] if gpu is None else [gpu] if backend == "triton" else [gpu, "cpu"]
    if backend != "auto":
        return [(backend, name) for name in devices]
    by_kind = {"cpu": ["native"], "cuda": ["triton", "torch"]}
    return [(b, name) for name in devices for b in by_kind.get(name.partition(":")[0], ["torch"])]


def _triton(model: RendererModel, precision: Precision, threads: int, device: str) -> Engine:
    require("gpu", "torch", "triton")
    from triton.errors import TritonError

    from relume.backends.triton.engine import TritonEngine

    try:
        return TritonEngine(model, precision, threads, device)
    except TritonError as error:
        raise RelumeError(
            f"Triton cannot run these kernels on this GPU ({first_line(error)}). Choose the torch "
            "backend, or try a newer PyTorch and Triton."
        ) from error
    # Triton asserts that it finds the driver's library.
    except (RuntimeError, OSError, AssertionError, subprocess.SubprocessError) as error:
        raise RelumeError(
            f"Triton cannot build its kernels here ({first_line(error)}). It needs a C compiler, "
            "Python's headers and a cache folder that it can write. Provide them, or choose the "
            "torch backend."
        ) from error


def _build(
    model: RendererModel, precision: Precision, threads: int, backend: str, device: str
) -> Engine:
    if backend == "triton":
        return _triton(model, precision, threads, device)
    if backend == "torch":
        require("torch", "torch")
        from relume.backends.torch.engine import TorchEngine

        return TorchEngine(model, precision, threads, device)
    from relume.backends.cpu.renderer import CpuEngine

    return CpuEngine(model, precision, threads)


def _tried(
    model: RendererModel, precision: Precision, threads: int, backend: str, device: str
) -> Engine:
    """An engine that has run a small frame. Triton's must also agree with the reference on it."""
    engine = _build(model, precision, threads, backend, device)
    if backend == "triton":
        from relume.backends.triton.check import check

        check(engine, model)  # type: ignore[arg-type]
    else:
        engine.run(np.zeros((model.layout.quad, model.layout.quad, INPUT_CHANNELS), np.float32))
    return engine


def best_engine(
    model: RendererModel, precision: Precision, threads: int, backend: str, device: str
) -> Engine:
    options = _options(backend, device)
    if device != "auto" and options[0][0] == "triton" and len(options) > 1:
        require("gpu", "torch")
        from relume.backends.torch.device import check_device

        check_device(device)  # a device that is missing is no failure of Triton's
    for option, following in itertools.pairwise(options):
        try:
            return _tried(model, precision, threads, *option)
        except Exception as error:  # a compiler or a driver may raise anything
            _log.warning(
                "The %s backend cannot be used on %s, so the %s backend runs on %s instead. %s",
                *option,
                *following,
                first_line(error),
            )
    return _build(model, precision, threads, *options[-1])


# Engines run the network. `create_engine` chooses one.

_BACKENDS = ("auto", "native", "torch", "triton")
_NATIVE_PRECISIONS = ("int8", *EXACT_PRECISIONS)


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
            from relume.backends.cpu.renderer import CpuEngine

            return CpuEngine(as_renderer(model), precision, threads)
        from relume.backends.exact.engine import ExactEngine

        return ExactEngine(as_renderer(model), precision, threads)
    model = as_renderer(model)
    return best_engine(
        model, cast(Precision, precision or model.precision), threads, backend, device
    )


# Which engine runs an upscaler.

_UPSCALER_BACKENDS = ("auto", "native", "torch")


def create_upscaler_engine(
    model: UpscalerModel, backend: str, device: str, threads: int | None
) -> UpscalerEngine:
    if backend not in _UPSCALER_BACKENDS:
        raise RelumeError(
            f"The upscaler has no backend {backend!r}. Choose from {', '.join(_UPSCALER_BACKENDS)}."
        )
    check_threads(threads := usable_cores() if threads is None else threads)
    device = str(device)  # it may be a torch.device
    if backend != "torch" and device in ("auto", "cpu"):
        from relume.backends.cpu.upscaler import CpuUpscalerEngine

        return CpuUpscalerEngine(model, threads)
    if backend == "native":
        raise RelumeError(f"The native backend runs on the CPU. For {device!r}, choose 'torch'.")
    require("torch", "torch")
    from relume.backends.torch.engine import TorchUpscalerEngine

    return TorchUpscalerEngine(model, threads, "cpu" if device == "auto" else device)


# Any model as a PyTorch module.


def to_module(model: ModelSource = "default", *, precision: str | None = None) -> "torch.nn.Module":
    """The model as a differentiable module, from lanes [B, Fh, Fw, 16] to the head [B, Fh, Fw, 4].

    It has its own copy of the weights. In fp8, gradients pass straight through each rounding.
    """
    if precision is not None and precision not in PRECISIONS:
        raise RelumeError(f"precision is {precision!r}. Choose {' or '.join(PRECISIONS)}.")
    require("torch", "torch")
    from relume.backends.torch.renderer import Network

    model = as_renderer(model)
    return Network.from_model(model, precision or model.precision)
