"""The tracer in native/tracer/, as a C library: the wheel's for the CPU, and nvcc's for a GPU."""

import ctypes
import functools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError, first_line
from relume.files import cached, checksum
from relume.training.scenes import records

_CLONE = Path(__file__).parents[4] / "native" / "tracer"
_SUFFIX = ".dll" if sys.platform == "win32" else ".so"


def _installed(name: str) -> Path | None:
    """An editable install keeps built files apart from this one."""
    places = (Path(root, "training", "scenes", name) for root in sys.modules["relume"].__path__)
    return next((place for place in places if place.exists()), None)


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RelumeError(f"Cannot load {path} ({first_line(error)}). Delete it.") from error


def _compile(compiler: str, source: Path, *options: str) -> Path:
    if not shutil.which(compiler):
        raise RelumeError(f"The tracer needs {compiler}, which is not on the PATH. Install it.")

    def make(folder: Path) -> None:
        logging.getLogger("relume").info("Compiling the tracer with %s, once.", compiler)
        output = folder / f"tracer{_SUFFIX}"
        command = [compiler, "-O3", "-shared", *options, str(source), "-o", str(output)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            words = (run.stderr or run.stdout).strip()[-600:]
            raise RelumeError(f"{compiler} cannot compile the tracer: {words}")

    files = [checksum(path) for path in sorted(source.parent.iterdir())]
    return cached("tracer", (compiler, options, files), make) / f"tracer{_SUFFIX}"


@functools.cache
def cpu() -> ctypes.CDLL:
    """In a clone that was never built, it is compiled on first use."""
    options = "-std=c++20", "-fPIC", "-fno-math-errno", "-fno-trapping-math"
    compiler = os.environ.get("CXX", "g++")
    path = _installed(f"_tracer{_SUFFIX}") or _compile(compiler, _CLONE / "cpu.cpp", *options)
    library = _load(path)
    if any(library.relume_record_size(n) != r.itemsize for n, r in enumerate(records.SHARED)):
        raise RelumeError(f"{path} is from another version of Relume. Install Relume again.")
    return library


def compile_cuda(capability: tuple[int, int]) -> Path:
    source = (_installed("cuda") or _CLONE) / "cuda.cu"
    options = ["-std=c++17", "--use_fast_math", "-arch=sm_{}{}".format(*capability)]
    if sys.platform != "win32":
        options.append("-Xcompiler=-fPIC")
    return _compile("nvcc", source, *options)


@functools.cache
def cuda(capability: tuple[int, int]) -> ctypes.CDLL:
    library = _load(compile_cuda(capability))
    library.relume_check.restype = library.relume_render.restype = ctypes.c_char_p
    return library


def build_bvh(low: Array, high: Array, leaf_size: int) -> tuple[Array, Array]:
    """The nodes over one or more boxes [N, 3], and the order in which leaves hold them."""
    boxes, count = np.stack([low, high], 1).astype(np.float32, order="C"), len(low)
    nodes, order = np.zeros(2 * count, records.NODE), np.zeros(count, np.int32)
    used = cpu().relume_build(boxes.ctypes, count, leaf_size, nodes.ctypes, order.ctypes)
    return nodes[:used], order
