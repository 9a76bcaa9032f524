"""Several processes that share each batch, when started by `torchrun`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import distributed, nn

from relume.engines.torch.engine import check_device


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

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
    if "WORLD_SIZE" not in os.environ:
        yield Team(device=device)
        return
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        check_device(str(device))
        torch.accelerator.set_device_index(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
