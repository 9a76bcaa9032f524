"""The reference network as an engine, on any device that PyTorch has."""

import contextlib
from collections.abc import Iterator

import torch

from relume.arrays import Array
from relume.engines.base import Engine
from relume.engines.torch.network import Network
from relume.errors import RelumeError
from relume.network.plan import Plan
from relume.weights.model import Model, Precision


def cpu_has_bf16() -> bool:
    """Where it is emulated, BF16 is slower than FP32."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("bf16"))


@contextlib.contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """PyTorch's thread count is global, so it is put back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (
        RuntimeError,
        AssertionError,
        ImportError,
    ) as error:  # each device fails its own way
        cause = str(error).splitlines()[0]
        raise RelumeError(
            f"PyTorch cannot use the device {device!r} ({cause}). Choose 'cpu', or install a "
            "build of PyTorch for that device."
        ) from error


class TorchEngine(Engine):
    backend = "torch"

    def __init__(self, model: Model, precision: Precision, threads: int, device: str) -> None:
        super().__init__(model, precision, threads)
        check_device(device)
        self.device = device
        self.network = Network.from_model(model, precision).to(device)

    def _run(self, plan: Plan, lanes: Array) -> Array:
        with using_threads(self.threads), torch.inference_mode():
            return self.network(torch.tensor(lanes, device=self.device)[None])[0].cpu().numpy()
