"""Choosing each kernel's tiles by timing them, once for each kind of GPU.

Triton's own autotuner would tune within the first frame of each size. Here one choice serves
every size, so the binaries that pass the first-use check are those that render.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import triton
from triton.errors import TritonError

from relume.engines.torch.device import Device
from relume.engines.triton.launch import Launch, Tiles
from relume.engines.triton.notes import Notes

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


def _seconds(launch: Launch, tiles: Tiles, home: Device) -> float:
    """From a graph, since Python takes longer to launch a small kernel than the GPU to run it."""
    launch.run(tiles)  # loads it

    def work() -> None:
        for _ in range(_LAUNCHES):
            launch.run(tiles)

    replay, times = home.recorded(work), []
    for _ in range(_ROUNDS):
        home.wait()
        started = perf_counter()
        replay()
        home.wait()
        times.append(perf_counter() - started)
    return min(times)


def _fastest(launch: Launch, options: Sequence[Tiles], home: Device) -> Tiles:
    """Of those that compile and fit. If there are none, the first one's error is raised."""
    times, errors = {}, []
    for index, tiles in enumerate(options):
        try:
            times[index] = _seconds(launch, tiles, home)
        except (TritonError, RuntimeError) as error:
            errors.append(error)
    if not times:
        raise errors[0]
    return options[min(times, key=times.__getitem__)]


def remember(chosen: Mapping[str, Tiles], notes: Notes) -> None:
    for shape, tiles in chosen.items():
        notes.write(shape, repr(tiles))


def remembered(options: Mapping[str, Sequence[Tiles]], notes: Notes) -> dict[str, Tiles]:
    """By shape, the choices that are known."""
    texts = {shape: notes.read(shape) for shape in options}
    return {shape: t for shape in options for t in options[shape] if repr(t) == texts[shape]}


def tune(
    launches: Sequence[Launch],
    options: Mapping[str, Sequence[Tiles]],
    notes: Notes,
    home: Device,
    threads: int,
) -> dict[str, Tiles]:
    """Time the options of these launches, which overwrites their buffers, and note the best."""
    _log.info(
        "Compiling and tuning %d kernels for this GPU. It may take minutes, and is done once.",
        len(launches),
    )
    compile_all(((launch, t) for launch in launches for t in options[launch.shape]), threads)
    chosen = {}
    for launch in launches:
        chosen[launch.shape] = _fastest(launch, options[launch.shape], home)
        remember({launch.shape: chosen[launch.shape]}, notes)  # at once, in case of Ctrl-C
    return chosen
