"""The GPU's training kernels against PyTorch's own gradients, in Triton's interpreter."""

import json
import os
import subprocess
import sys
from collections import ChainMap
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton has wheels only for Linux")

import interpreted
import torch

from relume.backends.triton.launch import TESTED
from relume.models.renderer.layout import Layout, Level
from relume.training.fused import triton as fused

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    interpreted.correct(monkeypatch)


def block_of(width, phase=1):
    (block,) = fused.checked_blocks(Layout((Level(width, 1),), Level(32, 1)))
    return replace(block, phase=phase)


@pytest.mark.parametrize(
    ("width", "shape", "phase"),
    [
        (32, (2, 9, 13), 1),
        (32, (1, 1, 2), 0),
        (96, (1, 5, 14), 2),
        (160, (1, 10, 7), 3),
        (288, (1, 3, 5), 0),  # whose FFN is left to PyTorch
    ],
)
@pytest.mark.slow
def test_output_and_every_gradient_match(monkeypatch, width, shape, phase):
    """Few programs, so that they go round their loops; and NaN in all that they must write."""
    interpreted.police(monkeypatch)
    monkeypatch.setattr(fused, "_PROGRAMS", 4)
    monkeypatch.setattr(fused, "_sums", lambda _, *size: torch.full(size, torch.nan))
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    errors = dict(fused.errors(block_of(width, phase), shape, CPU))
    assert len(errors) == 10
    assert all(error < 5e-3 for error in errors.values()), errors  # FP16 rounds by 5e-4


def test_queries_and_keys_too_short_to_normalise_get_their_own_gradient(monkeypatch):
    usual = fused._trial_weights

    def faint(block, random):
        weights = usual(block, random)
        weights["qkv"][:, :64] *= 8e-4  # about half fall below the least length
        return weights

    monkeypatch.setattr(fused, "_trial_weights", faint)
    errors = dict(fused.errors(block_of(32), (1, 8, 8), CPU))
    assert all(error < 0.02 for error in errors.values()), errors


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("forward", "backward"), [(6e4, 1), (1, 6e4)])
def test_an_overflow_in_either_pass_reaches_the_weights_gradients(forward, backward):
    module = fused.TritonBlock(block_of(32), "float")
    weights = fused._trial_weights(module.block, torch.Generator().manual_seed(0))
    module.load_state_dict(weights)
    z = module.transform(torch.full((1, 4, 4, 32), float(forward)))
    z.backward(torch.full_like(z, backward))
    assert not module.w2.grad.isfinite().all() or not module.qkv.grad.isfinite().all()


# A width takes five seconds, so most are left to tests/checks/gpus.
EVERY = [("sm_90", [32, 64, 96, 160, 256]), ("sm_89", [32, 128, 256]), ("sm_80", [128, 256])]


@pytest.mark.parametrize(
    ("target", "widths"), EVERY if os.environ.get("RELUME_TEST_EVERY_GPU") else [("sm_90", [96])]
)
@pytest.mark.slow
def test_every_kernel_compiles(target, widths):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    program = Path(__file__).parents[1] / "helpers" / "offline_training.py"
    command = [sys.executable, program, target, *map(str, widths)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = ChainMap(*map(json.loads, done.stdout.splitlines()))
    assert len({shape.split()[0] for shape in reports}) == 7
    for shape, report in reports.items():
        assert report["shared_bytes"] <= TESTED[target].shared_bytes, shape
        assert report["tensor_core"], shape
        assert target != "sm_90" or report["spilled_bytes"] <= 128, shape
