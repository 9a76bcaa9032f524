"""Choosing each kernel's tiles by timing them, once for each kind of GPU.

Triton's own autotuner would tune within the first frame of each size. Here one choice serves
every size, so the binaries that pass the first-use check are those that render.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import triton
from triton.runtime.errors import OutOfResources

from relume.engines.torch.device import Device
from relume.engines.triton.launch import Launch, Tiles
from relume.engines.triton.notes import Notes
from relume.errors import RelumeError

_log = logging.getLogger("relume")
_LAUNCHES, _ROUNDS = 10, 5
_MOST_COMPILERS = 8  # each takes some hundreds of MB


def compile_all(jobs: Iterable[tuple[Launch, Tiles]], threads: int) -> None:
    with ThreadPoolExecutor(min(threads, _MOST_COMPILERS)) as pool:
        try:
            with triton.AsyncCompileMode(pool):
                for launch, tiles in jobs:
                    launch.run(tiles, compile_only=True)
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for them all


def _seconds(launch: Launch, tiles: Tiles, home: Device) -> float:
    """From a graph, since Python takes longer to launch a small kernel than the GPU to run it."""
    try:
        launch.run(tiles)
    except OutOfResources:
        return float("inf")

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
        times = [_seconds(launch, tiles, home) for tiles in options[launch.shape]]
        if min(times) == float("inf"):
            raise RelumeError(
                f"This GPU has too little shared memory for the kernel {launch.shape}. "
                "Choose the torch backend."
            )
        chosen[launch.shape] = options[launch.shape][times.index(min(times))]
        notes.write(launch.shape, repr(chosen[launch.shape]))
    return chosen
