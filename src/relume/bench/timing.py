"""Timing one model on one engine, and the matrix product that speeds are a share of."""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from relume.backends.cpu.renderer import CpuEngine
from relume.backends.select import create_engine
from relume.bench.subjects import model_for, noise_lanes
from relume.errors import RelumeError, is_installed
from relume.geometry import Size
from relume.models.renderer.plan import make_plan, padded_size

T = TypeVar("T")
_PRODUCT_SHAPE, _PRODUCT_GMACS = (2048, 2048), 2048**3 / 1e9


def best_seconds(work: Callable[[], object], repeats: int, *, warm: bool = False) -> float:
    """The fastest of `repeats` calls. Unless `work` is warm, one more comes first."""
    times = []
    for _ in range(repeats + (not warm)):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[-repeats:])


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """So that peak memory is the work's own, and no other library's threads are spinning."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except (MemoryError, BrokenProcessPool) as error:
        raise RelumeError(
            "A timing ran out of memory, or its process was killed. Choose a smaller size."
        ) from error


def peak_megabytes() -> float | None:
    # On Linux getrusage also counts the parent that this process was forked from.
    if sys.platform == "linux":
        found = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 / 1e6 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return None


@dataclass(frozen=True)
class Product:
    name: str
    gmacs: float  # 10**9 multiply-accumulates a second


def numpy_rate() -> Product:
    """On as many threads as its BLAS took from the environment."""
    values = np.random.default_rng(0).random(_PRODUCT_SHAPE, np.float32)
    return Product("NumPy FP32", _PRODUCT_GMACS / best_seconds(lambda: values @ values, 15))


def product_rate(threads: int) -> Product:
    if not is_installed("torch"):
        return Product(
            "NumPy FP32 on all cores, since PyTorch is not installed", numpy_rate().gmacs
        )
    import torch

    from relume.backends.torch.engine import cpu_has_bf16

    torch.set_num_threads(threads)
    kind, dtype = ("BF16", torch.bfloat16) if cpu_has_bf16() else ("FP32", torch.float32)
    left, right = torch.randn(2, *_PRODUCT_SHAPE).to(dtype)
    return Product(f"PyTorch {kind}", _PRODUCT_GMACS / best_seconds(lambda: left @ right, 15))


@dataclass(frozen=True)
class Timing:
    model: str
    backend: str
    precision: str
    size: str
    seconds: float
    gmacs: float
    peak_megabytes: float | None


def time_engine(source: str, backend: str, size: Size, threads: int, repeats: int) -> Timing:
    """`engine.run` on one frame."""
    model = model_for(source)
    engine = create_engine(model, backend=backend, device="cpu", threads=threads)
    field = padded_size(model.layout, size)
    lanes = noise_lanes(field)
    seconds = best_seconds(lambda: engine.run(lanes), repeats)
    rate = make_plan(model.layout, field).macs() / seconds / 1e9
    backend = f"native {engine.isa.name}" if isinstance(engine, CpuEngine) else backend
    return Timing(model.name, backend, engine.precision, str(size), seconds, rate, peak_megabytes())
