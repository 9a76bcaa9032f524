"""Which engine runs an upscaler."""

from relume.engines.cores import usable_cores
from relume.errors import RelumeError, require
from relume.limits import check_threads
from relume.upscaler.base import Engine
from relume.upscaler.model import UpscalerModel

_BACKENDS = ("auto", "native", "torch")


def create_engine(model: UpscalerModel, backend: str, device: str, threads: int | None) -> Engine:
    if backend not in _BACKENDS:
        raise RelumeError(
            f"The upscaler has no backend {backend!r}. Choose from {', '.join(_BACKENDS)}."
        )
    check_threads(threads := usable_cores() if threads is None else threads)
    device = str(device)  # it may be a torch.device
    if backend != "torch" and device in ("auto", "cpu"):
        from relume.upscaler.native.engine import NativeEngine

        return NativeEngine(model, threads)
    if backend == "native":
        raise RelumeError(f"The native backend runs on the CPU. For {device!r}, choose 'torch'.")
    require("torch", "torch")
    from relume.upscaler.reference.engine import ReferenceEngine

    return ReferenceEngine(model, threads, "cpu" if device == "auto" else device)
