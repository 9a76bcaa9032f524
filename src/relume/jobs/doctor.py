"""What this machine can run, tried out, and what would make it faster."""

import importlib.metadata
import platform
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from relume import system
from relume.arrays import Array
from relume.backends.cpu import _kernels
from relume.backends.cpu.runtime import instruction_set
from relume.errors import first_line, install_command, is_installed
from relume.geometry import Size
from relume.media import codecs, formats
from relume.models.registry import as_renderer
from relume.models.renderer.model import RendererModel
from relume.pipeline.renderer import Renderer
from relume.system import torch_builds, usable_cores

FRAME = Size(64, 48)
_LEAST_AGREEMENT = 48  # dB: one level. Sound engines are over 55, and the whole edit is near 43
_BUILDS = {"cuda": "CUDA", "hip": "ROCm", "xpu": "Intel XPU", "mps": "macOS"}


@dataclass(frozen=True)
class Trial:
    backend: str
    device: str
    works: bool
    seconds: float | None = None  # for one frame, once it is warm
    problem: str | None = None


@dataclass(frozen=True)
class Findings:
    versions: dict[str, str | None]
    devices: dict[str, str]
    instruction_sets: list[str]  # the one in use first
    engines: list[Trial]  # the fastest kind first
    picture_formats: list[str]
    video_encoders: dict[str, bool]
    advice: list[str]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpus(kind: str | None) -> dict[str, str]:
    if kind in (None, "mps"):
        return {} if kind is None else {"mps": "Apple GPU"}
    import torch

    api = getattr(torch, kind)
    found = map(api.get_device_properties, range(api.device_count()))
    return {
        f"{kind}:{i}": f"{p.name}, {p.total_memory / 2**30:.0f} GiB" for i, p in enumerate(found)
    }


def _render(model: RendererModel, backend: str, device: str) -> tuple[Array, float]:
    """The third frame of a still stream: by then history and graphs are in use."""
    y, x = np.indices(FRAME[::-1])
    frame = (128 + 90 * np.sin(np.dstack([x / 5 + y / 9, x * y / 300, y / 3]))).astype(np.uint8)
    renderer = Renderer(model, backend=backend, device=device)
    for _ in range(3):
        started = time.perf_counter()
        picture = renderer.render(frame, motion=np.zeros((*x.shape, 2), np.float32))
    return picture, time.perf_counter() - started


def _trials(gpu: str | None) -> Iterator[Trial]:
    """The slowest kind first. Each picture is compared with the first."""
    engines = [("native", "cpu"), ("torch", "cpu")]
    engines += [("torch", gpu)] if gpu else []
    engines += [("triton", "cuda")]
    model, first = as_renderer("default"), None
    for backend, device in engines:
        if backend != "native" and not is_installed(backend):
            yield Trial(backend, device, False, problem=f"{backend} is not installed.")
        elif device not in ("cpu", gpu):
            yield Trial(backend, device, False, problem="No NVIDIA or AMD GPU can be used.")
        else:
            try:
                picture, seconds = _render(model, backend, device)
            except Exception as error:  # telling of any failure is the job
                yield Trial(backend, device, False, problem=first_line(error))
                continue
            first = picture if first is None else first
            levels = float(np.sqrt(np.mean((picture - first.astype(float)) ** 2)))
            if levels <= 255 / 10 ** (_LEAST_AGREEMENT / 20):
                yield Trial(backend, device, True, seconds)
            else:
                yield Trial(backend, device, False, problem=f"It is {levels:.0f} levels off.")


def _advice(gpu: str | None) -> Iterator[str]:
    triton = (
        f"run this in a clone of Relume: {install_command('gpu')}"
        if sys.platform == "linux"
        else "use Linux or WSL, or install the triton-windows package"
    )
    if gpu == "cuda" and not is_installed("triton"):
        yield f"For the triton engine, the fastest on this GPU, {triton}"
    if gpu is not None:
        return
    drivers = system.drivers()
    if fitting := sorted(drivers & torch_builds()):
        yield (
            f"PyTorch is built for {_BUILDS[fitting[0]]}, but finds no GPU. Update the driver, and "
            "check CUDA_VISIBLE_DEVICES and your right to use the device."
        )
    elif drivers:
        builds = " or ".join(name for kind, name in _BUILDS.items() if kind in drivers)
        then = (
            f" Then, for the triton engine, {triton}" if "cuda" in drivers else ""
        )  # ROCm's has it
        yield f"A GPU's driver is here. To use it, install the {builds} build of PyTorch.{then}"
    else:
        yield "No GPU was found, so native is the fastest engine here. There is nothing to install."


def examine() -> Findings:
    import av

    problems, gpu = [], None
    devices = {"cpu": f"{platform.machine()}, {usable_cores()} usable cores"}
    try:
        gpu = system.find_gpu()
        devices |= _gpus(gpu)
    except Exception as error:  # a broken install may raise anything on import
        problems.append(f"PyTorch does not work ({first_line(error)}). Install it again.")
    names, used = [isa.name for isa in _kernels.usable_instruction_sets()], instruction_set().name
    if used != names[0]:
        problems.append(f"RELUME_ISA holds the native engine to {used}. Unset it for {names[0]}.")
    engines = list(_trials(gpu))[::-1]
    problems += [
        f"The {trial.backend} engine fails on {trial.device}. Update the driver and PyTorch, and "
        "if it still fails, report this output."
        for trial in engines
        if not trial.works and trial.device == gpu and is_installed(trial.backend)
    ]
    return Findings(
        versions={"python": platform.python_version()}
        | {name: _version(name) for name in ("relume", "numpy", "av", "torch", "triton")},
        devices=devices,
        instruction_sets=sorted(names, key=lambda name: name != used),
        engines=engines,
        picture_formats=[format.name for format in formats.FORMATS],
        video_encoders={n: c.encoder in av.codecs_available for n, c in codecs.CODECS.items()},
        advice=[*problems, *_advice(gpu)],
    )
