"""Autotuning: the tile sizes worth timing, the timing, and its cache."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import torch
import triton
from triton import next_power_of_2
from triton.errors import TritonError
from triton.runtime.cache import get_cache_manager

from relume.backends.torch.device import DeviceContext
from relume.backends.triton.launch import Launch, Target, Tiles
from relume.models.base import Precision

# The tile sizes worth timing for each launch. `benchmarks/gpu_compile.py` reports on them all.

_STEP_BYTES = 128  # of each token in one step of a GEMM: a cache line, and the widest swizzle


def _window(width: int, target: Target) -> list[tuple[int, int, int]]:
    """HIDDEN, warps and stages. With four warps or fewer, GEMMs chain within registers."""
    if target.capability == 90:
        return [(64, 4, 1), (128, 8 if width > 128 else 4, 2 if width > 32 else 1)]
    if target.name.startswith("gfx9"):
        return [(64, 4, 1), (128, 4, 1)] if width <= 128 else [(64, 4, 1)]
    if width == 32:
        return [(64, 4, 1), (32, 2, 1)]
    return [(64, 4, 1), (32, 4, 2)] if width == 64 else [(64, 8, 1), (32, 4, 1)]


def candidates(launch: Launch, target: Target, precision: Precision) -> list[Tiles]:
    """The plainest first. They are few, since each takes seconds to compile at first use."""
    sizes = {name: value for name, value in launch.constants.items() if isinstance(value, int)}
    if launch.name == "window_block":
        options = _window(sizes["TILE"], target)
        return [{"HIDDEN": h, "num_warps": w, "num_stages": s} for h, w, s in options]
    usual = {"num_warps": 4, "num_stages": 2 if target.is_amd else 3}
    if launch.name == "global_attention":
        return [usual]
    inputs = sizes.get("K") or sizes.get("BELOW") or sizes["C"]
    usual["STEP"] = min(
        _STEP_BYTES // min(target.operand(precision).itemsize, 2), next_power_of_2(inputs)
    )
    if launch.name == "linear":
        small = {**usual, "TOKENS": 64, "OUTPUTS": 64}
        large = [
            {**small, "OUTPUTS": 128},
            {**usual, "TOKENS": 128, "OUTPUTS": 128, "num_warps": 8},
        ]
        return [small, *large] if sizes["N"] >= 256 else [small]
    if launch.name not in ("enter", "leave"):
        return [usual]
    warps = (4, 8) if target.name.startswith("gfx1") else (4,)  # RDNA spills with four
    return [{**usual, "OUTPUTS": 64, "num_warps": count} for count in warps]


# What was found out about a GPU, kept in Triton's own cache beside the kernels it concerns.


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    return _digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])


class AutotuneCache:
    """Short texts by subject. Any change of the GPU, the kernels or the libraries starts afresh.

    An entry that cannot be read or written only means that the work is done again.
    """

    def __init__(self, *setting: object) -> None:
        self._key = _digest(*setting, triton.__version__, torch.__version__, _source_digest())

    def read(self, subject: str) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if path := get_cache_manager(self._key).get_file(f"relume-{_digest(subject)}"):
                return Path(path).read_text()
        return None

    def write(self, subject: str, text: str) -> None:
        with contextlib.suppress(OSError):
            get_cache_manager(self._key).put(text, f"relume-{_digest(subject)}", binary=False)


# Choosing each kernel's tiles by timing them, once for each kind of GPU.
#
# Triton's own autotuner would tune within the first frame of each size. Here one choice serves
# every size, so the binaries that pass the first-use check are those that render.

_log = logging.getLogger("relume")
_LAUNCHES, _ROUNDS = 10, 5
_MOST_COMPILERS = 8  # each takes some hundreds of MB


def compile_all(jobs: Iterable[tuple[Launch, Tiles]], threads: int) -> None:
    """Side by side. A kernel that does not compile raises its error when it is run."""
    with ThreadPoolExecutor(min(threads, _MOST_COMPILERS)) as pool:
        try:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                for launch, tiles in jobs:
                    launch.run(tiles, compile_only=True)
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for them all


def _seconds(launch: Launch, tiles: Tiles, context: DeviceContext) -> float:
    """From a graph, since Python takes longer to launch a small kernel than the GPU to run it."""
    launch.run(tiles)  # loads it

    def work() -> None:
        for _ in range(_LAUNCHES):
            launch.run(tiles)

    replay, times = context.recorded(work), []
    for _ in range(_ROUNDS):
        context.wait()
        started = perf_counter()
        replay()
        context.wait()
        times.append(perf_counter() - started)
    return min(times)


def _fastest(launch: Launch, options: Sequence[Tiles], context: DeviceContext) -> Tiles:
    """Of those that compile and fit. If there are none, the first one's error is raised."""
    times, errors = {}, []
    for index, tiles in enumerate(options):
        try:
            times[index] = _seconds(launch, tiles, context)
        except (TritonError, RuntimeError) as error:
            errors.append(error)
    if not times:
        raise errors[0]
    return options[min(times, key=times.__getitem__)]


def remember(chosen: Mapping[str, Tiles], cache: AutotuneCache) -> None:
    for shape, tiles in chosen.items():
        cache.write(shape, repr(tiles))


def remembered(options: Mapping[str, Sequence[Tiles]], cache: AutotuneCache) -> dict[str, Tiles]:
    """By shape, the choices that are known."""
    texts = {shape: cache.read(shape) for shape in options}
    return {shape: t for shape in options for t in options[shape] if repr(t) == texts[shape]}


def tune(
    launches: Sequence[Launch],
    options: Mapping[str, Sequence[Tiles]],
    cache: AutotuneCache,
    context: DeviceContext,
    threads: int,
) -> dict[str, Tiles]:
    """Time the options of these launches, which overwrites their buffers, and cache the best."""
    _log.info(
        "Compiling and tuning %d kernels for this GPU. It may take minutes, and is done once.",
        len(launches),
    )
    compile_all(((launch, t) for launch in launches for t in options[launch.shape]), threads)
    chosen = {}
    for launch in launches:
        chosen[launch.shape] = _fastest(launch, options[launch.shape], context)
        remember({launch.shape: chosen[launch.shape]}, cache)  # at once, in case of Ctrl-C
    return chosen
