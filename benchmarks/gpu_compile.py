"""Compiles every launch of a model with all its tile sizes, for GPUs that need not be here.

python benchmarks/gpu_compile.py [--target sm_90] [--model nvidia-71] [--only PATTERN]

Each line gives shared memory, registers, spills and matrix instructions. The exit status is 1 if
a launch has no tiles that both fit in shared memory and use matrix instructions.
"""

import argparse
import re
import sys
from pathlib import Path

from relume.backends.triton.launch import TESTED
from relume.backends.triton.tuning import candidates
from relume.bench import model_for

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
import offline_gpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", action="append", choices=TESTED, help="by default all")
    parser.add_argument("--model", action="append", help="by default: default, nvidia-71")
    parser.add_argument("--only", default="", help="a regular expression for the launches")
    options, failed = parser.parse_args(), False
    for model in map(model_for, options.model or ["default", "nvidia-71"]):
        for target in (TESTED[name] for name in options.target or TESTED):
            launches = offline_gpu.launches(model.layout, target, model.precision)
            for shape in filter(re.compile(options.only).search, launches):
                print(f"{model.name}, {target.name}: {shape}")
                launch, usable = launches[shape], False
                for tiles in candidates(launch, target, model.precision):
                    found = offline_gpu.report(launch, tiles, target)
                    fits = found.shared_bytes <= target.shared_bytes
                    usable |= fits and bool(found.tensor_core)
                    print(
                        "   ",
                        *(f"{name}={value}" for name, value in tiles.items()),
                        f"| {found.shared_bytes} B shared{'' if fits else ' (TOO MUCH)'},",
                        f"{found.registers} registers, {found.spilled_bytes} B spilled,",
                        " and ".join(found.tensor_core) or "NO MATRIX INSTRUCTIONS",
                        flush=True,
                    )
                failed |= not usable
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
