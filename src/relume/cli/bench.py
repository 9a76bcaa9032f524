"""`relume bench`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.errors import RelumeError, is_installed
from relume.system import usable_cores

if TYPE_CHECKING:
    from relume.bench import Section, Throughput, Timing


def _rate(gmacs: float | None, gemm: "Throughput") -> tuple[str, str]:
    return ("", "") if gmacs is None else (f"{gmacs:.0f}", f"{gmacs / gemm.gmacs:.0%}")


def _show_timings(timings: list["Timing"], gemm: "Throughput") -> None:
    rows = []
    for t in timings:
        memory = f"{t.peak_megabytes:.0f}" if t.peak_megabytes else "unknown"
        figures = f"{t.seconds:.3f}", *_rate(t.gmacs, gemm), memory
        rows.append((f"{t.model}, {t.precision}", t.backend, t.size, *figures))
    header = "Model", "Engine", "Size", "Seconds", "GMAC/s", "Share", "Peak MB"
    console.print_table(header, rows, text_columns=3)


def _show_profile(title: str, sections: list["Section"], gemm: "Throughput") -> None:
    network, rows = sum(section.seconds for section in sections if section.blocks), []
    for section in sections:
        times = f"{1000 * section.seconds:.1f}", f"{section.seconds / network:.1%}"
        rows.append((section.name, section.blocks, *times, *_rate(section.gmacs, gemm)))
    print(f"\n{console.printable(title)}")
    header = "Stage", "Blocks", "ms", "Of the network", "GMAC/s", "Share"
    console.print_table(header, rows, text_columns=2)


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
    """Time the network against this machine's matmul throughput.

    Args:
        model: A model to time; may be repeated. nvidia-71 and nvidia-31 get stand-in weights.
            An upscaler or a model for stills is timed over a whole frame, on its usual CPU engine.
        size: The frame size for the native engine.
        reference_size: The size at which it is compared with the PyTorch reference, if installed.
        repeats: The fastest of this many runs counts.
        profile: Show each stage of the native engine, in place of the comparison with PyTorch.
    """
    from relume import bench

    threads = threads or usable_cores()
    large, small = options.parse_size(size), options.parse_size(reference_size)
    runs = [("native", large)]
    if not profile and is_installed("torch"):
        runs += [("native", small), ("torch", small)]
    elif not profile:
        console.say("PyTorch is not installed, so the reference is not timed.")
    calls = []
    for name in model:
        if bench.is_transformer(name):
            calls += [(bench.time_engine, name, *run) for run in runs]
        elif profile:
            raise RelumeError(
                f"--profile times the renderer's transformer blocks, and {name} has none. Leave "
                "it out, or choose default or fast."
            )
        else:
            calls.append((bench.time_stage, name, "auto", large))

    in_fresh_process = bench.in_fresh_process
    before, timings, profiles = in_fresh_process(bench.matmul_throughput, threads), [], []
    with console.progress("Timings") as progress:
        for done, (timer, name, *run) in enumerate(calls):
            progress(done, len(calls))
            timings.append(in_fresh_process(timer, name, *run, threads, repeats))
            if profile:
                profiles.append(in_fresh_process(bench.profile, name, large, threads, repeats))
        progress(len(calls), len(calls))
    after = in_fresh_process(bench.matmul_throughput, threads)
    gemm = max(before, after, key=lambda measured: measured.gmacs)

    if as_json:
        rows = [asdict(timing) | {"share": timing.gmacs / gemm.gmacs} for timing in timings]
        for row, sections in zip(rows, profiles, strict=False):
            row["stages"] = [
                asdict(section) | {"share": section.gmacs and section.gmacs / gemm.gmacs}
                for section in sections
            ]
        print(json.dumps({"threads": threads, "product": asdict(gemm), "timings": rows}))
        return
    print(f"2048x2048 GEMM ({gemm.name}), {threads} threads: {gemm.gmacs:.0f} GMAC/s")
    _show_timings(timings, gemm)
    for timing, sections in zip(timings, profiles, strict=False):
        _show_profile(timing.model, sections, gemm)
