"""What makes training faster on the machine at hand."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import torch

from relume.engines.torch.engine import cpu_has_bf16

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def has_bf16(device: torch.device) -> bool:
    return cpu_has_bf16() if device.type == "cpu" else device.type in ("cuda", "xpu")


def _keep_freed_memory() -> None:
    """Otherwise glibc unmaps every large tensor, and each step faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    _keep_freed_memory()
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    # This hands FP32 products from MKL to oneDNN, which is twice as fast on Zen 5. Only AMX takes
    # it as leave to round them, which the nearly cancelling first layers could not bear.
    if cpu_has_bf16() and not torch.cpu.get_capabilities().get("amx_bf16"):
        products.fp32_precision = "bf16"
    # Far taps and closed gates make gradients so small that a CPU would crawl through them.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        products.fp32_precision = before
