"""Blocks whose forward and backward passes are kernels: native on a CPU, and Triton on a GPU."""

import logging
import subprocess
from typing import Literal, NamedTuple

import torch

from relume.backends.torch.renderer import BlockModule
from relume.errors import RelumeError, first_line, is_installed
from relume.models.renderer.layout import Layout
from relume.models.renderer.plan import blocks_of

_log = logging.getLogger("relume")


class Blocks(NamedTuple):
    kernels: Literal["native", "triton"] | None
    module: type[BlockModule]


PLAIN = Blocks(None, BlockModule)


def covers(layout: Layout) -> bool:
    return all(block.ffn == "dense" for block in blocks_of(layout))


def _without_triton(cause: str) -> Blocks:
    _log.warning("Training falls back to plain PyTorch, which is slower. %s", cause)
    return PLAIN


def checked_triton(layout: Layout, device: torch.device) -> Blocks:
    """Triton's kernels if they run on this device, and agree there with the plain module."""
    if not is_installed("triton"):
        return _without_triton("Its kernels need Triton, from Relume's 'gpu' extra.")
    from triton.errors import TritonError

    from relume.training.fused import triton

    try:
        triton.check(layout, device)
    except RelumeError as error:
        return _without_triton(str(error))
    except (
        TritonError,
        RuntimeError,
        OSError,
        AssertionError,  # Triton asserts that it finds the driver's library
        subprocess.SubprocessError,
    ) as error:
        return _without_triton(f"Triton cannot run its kernels here ({first_line(error)}).")
    return Blocks("triton", triton.TritonBlock)


def choose(layout: Layout, device: torch.device, *, fp8: bool) -> Blocks:
    if fp8 or not covers(layout):
        return PLAIN
    if device.type == "cpu":
        from relume.training.fused.native import FusedBlock

        return Blocks("native", FusedBlock)
    return checked_triton(layout, device) if device.type == "cuda" else PLAIN
