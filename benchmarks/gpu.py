"""Tests, times and trains on a GPU, from a bare checkout. The exit status is 1 if a step fails.

python benchmarks/gpu.py [STEP...] [--seconds 500 --assets PACK -o NAME.safetensors]

Each step has a process and a time limit of its own, so none can hang or break the others.
On a machine without a network, bring build/site from `pip install --target build/site
array-api-compat`. Only a recipe file needs pydantic too.
"""

import argparse
import importlib
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / folder) for folder in ("src", "tests", "tests/helpers", "build/site")]

STEPS = {  # the module, its function, and its seconds
    "check-training": ("gpu_training", "check", 90),
    "check-engine": ("gpu_engine", "check_engine", 180),
    "time-training": ("gpu_training", "measure", 180),
    "time-engine": ("gpu_engine", "measure", 180),
    "train": ("gpu_training", "train", 240),  # beyond --seconds, to build the library and tracer
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("steps", nargs="*", help=f"of {', '.join(STEPS)}. By default all; train needs --seconds")
    add("--device", default="cuda", help="cpu rehearses, at tiny sizes in Triton's interpreter")
    add("--no-compile", action="store_true", help="without torch.compile and training's graphs")
    add("--patience", type=float, default=1, help="multiplies every time limit")
    add("--seconds", type=float, default=0, help="of training")
    add("--assets", type=Path, help="the pack that scenes are made from")
    add("--from", dest="start", help="the model to time and to train. By default `default`")
    add("--recipe", help="a name or a file. By default `default`, on 16 crops of 448")
    add("--seed", type=int, default=0)
    add("-o", "--output", type=Path, default=Path("trained.safetensors"))
    add("--in-process", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"There is no step {unknown.pop()}. Choose from {', '.join(STEPS)}.")
    options.steps = options.steps or [name for name in STEPS if name != "train" or options.seconds]
    if "train" in options.steps and not (options.seconds > 0 and options.assets):
        parser.error("Training needs --seconds and --assets.")
    options.rehearsal = options.device == "cpu"
    tiny = str(ROOT / "tests" / "fixtures" / "model-v1.safetensors")
    options.start = options.start or (tiny if options.rehearsal else "default")
    return options


def work(name: str, options: argparse.Namespace) -> bool:
    if options.rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"
    import torch
    import triton

    if options.rehearsal:
        import interpreted
        import pytest

        interpreted.correct(pytest.MonkeyPatch())
    elif not torch.cuda.is_available():
        sys.exit("PyTorch finds no NVIDIA or AMD GPU. Run `relume doctor` to see why.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("relume").setLevel(logging.INFO)
    where = "A rehearsal" if options.rehearsal else torch.cuda.get_device_name(options.device)
    print(f"{where}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    module, function, _ = STEPS[name]
    return getattr(importlib.import_module(module), function)(options)


def outcome(name: str, limit: float) -> str:
    command = [sys.executable, "-u", __file__, *sys.argv[1:], "--in-process", name]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "RAN OUT OF TIME"
        finally:
            if process.poll() is None:  # with its compilers and workers
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    options = parse()
    if options.in_process:
        return 0 if work(options.in_process, options) else 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = []
    for name in options.steps:
        print(f"\n== {name}", flush=True)
        limit = STEPS[name][2] * options.patience + (options.seconds if name == "train" else 0)
        begun = time.monotonic()
        results.append((name, outcome(name, limit), time.monotonic() - begun))
    print()
    for name, result, seconds in results:
        print(f"{name}: {result}, after {seconds:.0f} s")
    return 0 if all(result == "passed" for _, result, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
