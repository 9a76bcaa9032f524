"""Measures the tables of docs/performance.md, and prints them. Run it on an idle machine.

The rivals need: pip install ".[torch,onnx]" onnxruntime openvino
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import rivals
import whole_frames

from relume.backends.cpu import _kernels
from relume.bench import in_fresh_process, matmul_throughput, numpy_throughput, time_engine
from relume.geometry import Size
from relume.system import usable_cores

HD, FULL_HD, UHD = Size(1280, 720), Size(1920, 1080), Size(3840, 2160)
Rows = Iterator[tuple[str, str, str]]  # what is measured, the figure, and what it was made from


class Table:
    """Each public method is a section. Every figure is a ratio of timings taken side by side."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._models, self._rivals, self._clip = options.model, options.rival, options.clip
        self._first = options.model[0]
        self._threads, self._repeats = options.threads, options.repeats

    def _time(self, model: str, size: Size = FULL_HD, threads: int | None = None):
        job = model, "native", size, threads or self._threads, self._repeats
        return in_fresh_process(time_engine, *job)

    def _shares(self, *matmul: object) -> Rows:
        before = in_fresh_process(*matmul)
        for model in self._models:
            t, after = self._time(model), in_fresh_process(*matmul)
            rate, before = max(before.gmacs, after.gmacs), after
            yield (
                f"{t.model}, {t.precision}, {t.backend}: share of the matmul throughput",
                f"{t.gmacs / rate:.0%}",
                f"{t.seconds:.3f} s; {t.gmacs:.0f} of {rate:.0f} GMAC/s ({after.name})",
            )

    def network(self) -> Rows:
        yield from self._shares(matmul_throughput, self._threads)

    def avx2(self) -> Rows:
        if "avx2" not in [option.name for option in _kernels.usable_instruction_sets()]:
            yield "AVX2", "not measured", "this CPU lacks it"
            return
        threads = str(self._threads)
        held = {
            "RELUME_ISA": "avx2",
            "OPENBLAS_CORETYPE": "Haswell",
            "OPENBLAS_NUM_THREADS": threads,
        }
        with mock.patch.dict(os.environ, held):
            yield from self._shares(numpy_throughput)

    def int8(self) -> Rows:
        for isa in _kernels.usable_instruction_sets():
            if not _kernels.int8_twin(isa):
                continue
            with mock.patch.dict(os.environ, RELUME_ISA=isa.name):
                job = self._first, FULL_HD, self._threads, self._repeats
                gain, seconds, decibels = in_fresh_process(whole_frames.int8_gain, *job)
            yield (
                f"{self._first}, {isa.name}: speed of Renderer.render in int8, over float",
                f"{gain:.2f}",
                f"{seconds:.3f} s; {decibels:.0f} dB from the float image",
            )

    def rivals(self) -> Rows:
        if missing := rivals.missing_packages():
            sys.exit(f"The rivals need: pip install {' '.join(missing)}")
        for model in self._models:
            job = model, HD, self._threads, self._repeats
            theirs = {
                name: in_fresh_process(rivals.time_rival, name, *job) for name in self._rivals
            }
            ours = self._time(model, HD)
            each = [f"{name} {kind} {seconds:.2f} s" for name, (seconds, kind) in theirs.items()]
            yield (
                f"{ours.model} at {HD}: speed over the best rival's",
                f"{min(theirs.values())[0] / ours.seconds:.1f}",
                "; ".join([f"{ours.seconds:.2f} s", *each]),
            )

    def frame(self) -> Rows:
        job = self._first, FULL_HD, self._threads, 3 * self._repeats
        for motion, ratio in in_fresh_process(whole_frames.render_ratios, *job).items():
            yield f"Renderer.render over engine.run, {motion} motion", f"{ratio:.2f}", self._first

    def scale(self) -> Rows:
        job = self._first, self._threads, self._repeats
        guided, whole = in_fresh_process(whole_frames.scale_ratios, *job)
        yield (
            f"The guided filter to {UHD}, over engine.run at {FULL_HD}",
            f"{guided:.2f}",
            self._first,
        )
        yield f"Renderer.render of a still at {UHD}, over {FULL_HD}", f"{whole:.2f}", self._first

    def video(self) -> Rows:
        job = self._first, self._clip, FULL_HD, self._threads, self._repeats
        ratio, size = in_fresh_process(whole_frames.video_ratio, *job)
        yield "A video job over engine.run", f"{ratio:.2f}", f"{self._first} at {size}"

    def threads(self) -> Rows:
        def throughput(threads: int) -> float:
            return in_fresh_process(matmul_throughput, threads).gmacs

        for model in self._models:
            slow, one, two, fast = (
                throughput(1),
                self._time(model, threads=1),
                self._time(model, threads=2),
                throughput(2),
            )
            gain, possible = one.seconds / two.seconds, fast / slow
            yield (
                f"{one.model}: two threads' gain, of a matmul's",
                f"{gain / possible:.0%}",
                f"{gain:.2f} and {possible:.2f}",
            )

    def large(self) -> Rows:
        for model in self._models:
            job = model, FULL_HD, UHD, self._threads, self._repeats
            ratio, seconds = in_fresh_process(whole_frames.pixel_ratio, *job)
            yield (
                f"{model}: time per pixel at {UHD}, over {FULL_HD}",
                f"{ratio:.2f}",
                f"{seconds:.2f} s",
            )

    def memory(self) -> Rows:
        for size in (FULL_HD, UHD):
            for kind, frames in (("a still", 1), ("a stream", 3)):
                job = "nvidia-71", size, self._threads, frames
                peak = in_fresh_process(whole_frames.render_megabytes, *job)
                figure = f"{peak:.0f} MB" if peak else "unknown"
                yield f"Peak memory, 71 blocks, {kind} at {size}", figure, "the whole process"

    def start(self) -> Rows:
        ratio = in_fresh_process(whole_frames.start_ratio, self._first, 5 * self._repeats)
        yield "relume render of 256x256, less the network, over importing NumPy", f"{ratio:.1f}", ""


def main() -> None:
    sections = [name for name in vars(Table) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument(
        "--model",
        nargs="+",
        default=["default", "nvidia-71", "nvidia-31"],
        help="whole frames are timed with the first",
    )
    parser.add_argument("--rival", nargs="+", choices=rivals.RIVALS, default=list(rivals.RIVALS))
    parser.add_argument("--clip", type=Path, help="a video to use in place of the generated one")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    table = Table(options)
    print(f"| On {options.threads} threads | Measured | From |\n|---|--:|---|")
    for section in options.only:
        for row in getattr(table, section)():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
