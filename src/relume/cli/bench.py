"""`relume bench`"""

import json
import re
from dataclasses import asdict

from relume.cli import console, options
from relume.engines.cores import usable_cores
from relume.errors import RelumeError, is_installed
from relume.limits import check_size
from relume.network.geometry import Size


def _parse_size(text: str) -> Size:
    found = re.fullmatch(r"([1-9]\d{0,8})[xX]([1-9]\d{0,8})", text)
    if not found:
        raise RelumeError(f"The size is {text!r}. Write it as WIDTHxHEIGHT, such as 1920x1080.")
    size = Size(int(found[1]), int(found[2]))
    check_size("The size", *size)
    return size


def bench(
    *,
    model: tuple[str, ...] = ("default", "nvidia-71"),
    size: str = "1920x1080",
    reference_size: str = "512x512",
    repeats: options.Count = 3,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time the network against this machine's matrix product rate.

    Args:
        model: A model to time; may be repeated. nvidia-71 and nvidia-31 get stand-in weights.
        size: The frame size for the native engine.
        reference_size: The size at which it is compared with the PyTorch reference, if installed.
        repeats: The fastest of this many runs counts.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from relume.bench.timing import Timing, in_fresh_process, product_rate, time_engine

    threads, small = threads or usable_cores(), _parse_size(reference_size)
    runs = [("native", _parse_size(size))]
    if is_installed("torch"):
        runs += [("native", small), ("torch", small)]
    else:
        console.say("PyTorch is not installed, so the reference is not timed.")
    jobs = [(name, *run) for name in model for run in runs]
    products = [in_fresh_process(product_rate, threads)]
    timings: list[Timing] = []
    with console.progress("Timings") as progress:
        for job in jobs:
            progress(len(timings), len(jobs))
            timings.append(in_fresh_process(time_engine, *job, threads, repeats))
        progress(len(jobs), len(jobs))
    products.append(in_fresh_process(product_rate, threads))
    product = max(products, key=lambda measured: measured.gmacs)

    if as_json:
        rows = [asdict(timing) | {"share": timing.gmacs / product.gmacs} for timing in timings]
        print(json.dumps({"threads": threads, "product": asdict(product), "timings": rows}))
        return
    print(f"2048x2048 product ({product.name}), {threads} threads: {product.gmacs:.0f} GMAC/s")
    table = Table("Model", "Engine", "Size", "Seconds", "GMAC/s", "Share", "Peak MB", box=None)
    for t in timings:
        figures = f"{t.seconds:.3f}", f"{t.gmacs:.0f}", f"{t.gmacs / product.gmacs:.0%}"
        memory = f"{t.peak_megabytes:.0f}" if t.peak_megabytes else "unknown"
        table.add_row(Text(f"{t.model}, {t.precision}"), t.backend, t.size, *figures, memory)
    Console(width=110).print(table)
