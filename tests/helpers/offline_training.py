"""Compiles the training kernels for a GPU that is not here, and prints what came out.

python tests/helpers/offline_training.py TARGET WIDTH...
"""

import json
import sys
from dataclasses import asdict

import offline_gpu

from relume.backends.triton.launch import TESTED
from relume.training.fused.triton import launches

if __name__ == "__main__":
    target = TESTED[sys.argv[1]]
    for width in map(int, sys.argv[2:]):
        for launch, tiles in launches(width, target, offline_gpu.META):
            report = offline_gpu.report(launch, tiles, target)
            print(json.dumps({launch.shape: asdict(report)}), flush=True)
