"""Where training runs: the process group that `torchrun` starts, and each device's settings."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import distributed, nn

from relume.backends.torch.device import check_device
from relume.backends.torch.engine import cpu_has_bf16
from relume.system import keep_freed_memory


@dataclass(frozen=True)
class ProcessGroup:
    """Data-parallel processes, which share each batch. By default, one on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def broadcast(self, value: float) -> float:
        """The main process's value, for what every process must decide alike."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        distributed.broadcast(shared, 0)
        return float(shared)

    def average_gradients(self, module: nn.Module) -> None:
        if self.size == 1:
            return
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.size
        distributed.all_reduce(flat)
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))


@contextlib.contextmanager
def process_group(name: str) -> Iterator[ProcessGroup]:
    """`name` is a PyTorch device, or "auto". Each process takes the accelerator of its own rank."""
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    check_device(name)
    device = torch.device(name)
    alone = "WORLD_SIZE" not in os.environ
    if not alone and device.type != "cpu" and device.index is None:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        check_device(str(device))
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device)  # which is where Triton launches its kernels
    if alone:
        yield ProcessGroup(device=device)
        return
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


def has_bf16(device: torch.device) -> bool:
    return cpu_has_bf16() if device.type == "cpu" else device.type in ("cuda", "xpu")


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    keep_freed_memory()
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    # This hands FP32 GEMMs from MKL to oneDNN, which is twice as fast on Zen 5. Only AMX takes
    # it as leave to round them, which the nearly cancelling first layers could not bear.
    if cpu_has_bf16() and not torch.cpu.get_capabilities().get("amx_bf16"):
        matmul.fp32_precision = "bf16"
    # Far taps and closed gates make gradients so small that a CPU would crawl through them.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        matmul.fp32_precision = before
