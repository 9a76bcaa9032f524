"""Several processes that share each batch, when started by `torchrun`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import distributed, nn

from relume.backends.torch.device import check_device


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def agreed(self, value: float) -> float:
        """The leader's value, for what every process must decide alike."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        distributed.broadcast(shared, 0)
        return float(shared)

    def average_gradients(self, network: nn.Module) -> None:
        if self.size == 1:
            return
        gradients = [p.grad for p in network.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.size
        distributed.all_reduce(flat)
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))


@contextlib.contextmanager
def join(name: str) -> Iterator[Team]:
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
        yield Team(device=device)
        return
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
