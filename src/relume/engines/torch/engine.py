"""The reference network as an engine, on any device that PyTorch has."""

import abc

import torch
from torch import Tensor

from relume.arrays import Array
from relume.engines.base import Engine
from relume.engines.torch.device import Device, check_device, using_threads
from relume.engines.torch.network import Network
from relume.network.plan import Plan
from relume.weights.model import Model, Precision

__all__ = ["DeviceEngine", "TorchEngine", "check_device", "cpu_has_bf16", "using_threads"]


def cpu_has_bf16() -> bool:
    """Where it is emulated, BF16 is slower than FP32."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("bf16"))


class DeviceEngine(Engine):
    """An engine that works on tensors, so that frames can stay on its device."""

    def __init__(self, model: Model, precision: Precision, threads: int, device: str) -> None:
        super().__init__(model, precision, threads)
        self.device, self.home = str(device), Device(device, threads)

    def _run(self, plan: Plan, lanes: Array) -> Array:
        with self.home.working(f"a {plan.field} field"):
            return self.home.download(self.run_tensor(self.home.upload(lanes)).float())()

    @abc.abstractmethod
    def run_tensor(self, lanes: Tensor) -> Tensor:
        """As `run`, within `home.working`. The next run may overwrite the head."""


class TorchEngine(DeviceEngine):
    backend = "torch"

    def __init__(self, model: Model, precision: Precision, threads: int, device: str) -> None:
        super().__init__(model, precision, threads, device)
        with self.home.working(f"the weights of {model.name}"), torch.device("cpu"):
            self.network = Network.from_model(model, precision).to(self.home.place)

    def run_tensor(self, lanes: Tensor) -> Tensor:
        return self.network(lanes[None])[0]
