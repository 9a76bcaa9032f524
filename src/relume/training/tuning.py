"""What makes training faster on the machine at hand."""

import contextlib
from collections.abc import Iterator

import torch

from relume.backends.torch.engine import cpu_has_bf16
from relume.training.memory import keep_freed_memory


def has_bf16(device: torch.device) -> bool:
    return cpu_has_bf16() if device.type == "cpu" else device.type in ("cuda", "xpu")


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    keep_freed_memory()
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
