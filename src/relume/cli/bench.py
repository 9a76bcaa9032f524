"""`relume bench`"""

import json
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.cli.text import parse_size
from relume.errors import is_installed
from relume.system import usable_cores


def bench(
    *,
    model: tuple[str, ...] = ("default", "nvidia-71"),
    size: str = "1920x1080",
    reference_size: str = "512x512",
    repeats: options.Count = 3,
    threads: options.Threads = None,
    profile: Annotated[bool, Parameter(show_default=False)] = False,
    as_json: options.Json = False,
) -> None:
    """Time the network against this machine's matrix product rate.

    Args:
        model: A model to time; may be repeated. nvidia-71 and nvidia-31 get stand-in weights.
        size: The frame size for the native engine.
        reference_size: The size at which it is compared with the PyTorch reference, if installed.
        repeats: The fastest of this many runs counts.
        profile: Show each stage of the native engine, in place of the comparison with PyTorch.
    """
    from relume.bench import report
    from relume.bench.profile import stages_of
    from relume.bench.timing import in_fresh_process, product_rate, time_engine

    threads = threads or usable_cores()
    large, small = parse_size(size), parse_size(reference_size)
    runs = [("native", large)]
    if not profile and is_installed("torch"):
        runs += [("native", small), ("torch", small)]
    elif not profile:
        console.say("PyTorch is not installed, so the reference is not timed.")
    jobs = [(name, *run) for name in model for run in runs]
    products, timings, profiles = [in_fresh_process(product_rate, threads)], [], []
    with console.progress("Timings") as progress:
        for done, job in enumerate(jobs):
            progress(done, len(jobs))
            timings.append(in_fresh_process(time_engine, *job, threads, repeats))
            if profile:
                profiles.append(in_fresh_process(stages_of, job[0], large, threads, repeats))
        progress(len(jobs), len(jobs))
    products.append(in_fresh_process(product_rate, threads))
    product = max(products, key=lambda measured: measured.gmacs)

    if as_json:
        rows = [asdict(timing) | {"share": timing.gmacs / product.gmacs} for timing in timings]
        for row, stages in zip(rows, profiles, strict=False):
            row["stages"] = [
                asdict(stage) | {"share": stage.gmacs and stage.gmacs / product.gmacs}
                for stage in stages
            ]
        print(json.dumps({"threads": threads, "product": asdict(product), "timings": rows}))
        return
    print(f"2048x2048 product ({product.name}), {threads} threads: {product.gmacs:.0f} GMAC/s")
    report.show_timings(timings, product)
    for timing, stages in zip(timings, profiles, strict=False):
        report.show_profile(timing.model, stages, product)
