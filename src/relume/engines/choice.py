"""Which engine runs: the best that the request allows and that works here."""

import itertools
import logging
import subprocess

import numpy as np

from relume.engines.base import Engine
from relume.engines.gpus import find_gpu
from relume.errors import RelumeError, first_line, require
from relume.network.layout import LANES
from relume.weights.model import Model, Precision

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


def _triton(model: Model, precision: Precision, threads: int, device: str) -> Engine:
    require("gpu", "torch", "triton")
    from triton.errors import TritonError

    from relume.engines.triton.engine import TritonEngine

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


def _build(model: Model, precision: Precision, threads: int, backend: str, device: str) -> Engine:
    if backend == "triton":
        return _triton(model, precision, threads, device)
    if backend == "torch":
        require("torch", "torch")
        from relume.engines.torch.engine import TorchEngine

        return TorchEngine(model, precision, threads, device)
    from relume.engines.native.engine import NativeEngine

    return NativeEngine(model, precision, threads)


def _tried(model: Model, precision: Precision, threads: int, backend: str, device: str) -> Engine:
    """An engine that has run a small frame. Triton's must also agree with the reference on it."""
    engine = _build(model, precision, threads, backend, device)
    if backend == "triton":
        from relume.engines.triton.check import check

        check(engine, model)  # type: ignore[arg-type]
    else:
        engine.run(np.zeros((model.layout.quad, model.layout.quad, LANES), np.float32))
    return engine


def best_engine(
    model: Model, precision: Precision, threads: int, backend: str, device: str
) -> Engine:
    options = _options(backend, device)
    if device != "auto" and options[0][0] == "triton" and len(options) > 1:
        require("gpu", "torch")
        from relume.engines.torch.device import check_device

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
