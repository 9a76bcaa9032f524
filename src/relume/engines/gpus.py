"""Finding a GPU that PyTorch can use. Where there is none, PyTorch is not imported to learn it."""

import contextlib
import os
import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path

_ROOT = Path("/")
# By PyTorch's name for each kind of build: the files that its driver has on Linux and on Windows.
# Under WSL, every vendor's GPU is /dev/dxg.
_DRIVERS = {
    "cuda": (("dev/nvidiactl", "dev/nvgpu", "dev/dxg"), ("nvcuda.dll",)),
    "hip": (("dev/kfd", "dev/dxg"), ("amdhip64*.dll",)),
    "xpu": (("sys/module/i915", "sys/module/xe", "dev/dxg"), ("ze_loader.dll",)),
}


def drivers() -> set[str]:
    """The kinds of GPU that may be here: "cuda", "hip", "xpu" and "mps"."""
    if sys.platform == "darwin":
        return {"mps"} if platform.machine() == "arm64" else set()
    windows = sys.platform == "win32"
    folder = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32") if windows else _ROOT
    return {
        kind
        for kind, patterns in _DRIVERS.items()
        if any(any(folder.glob(pattern)) for pattern in patterns[windows])
    }


def torch_builds() -> set[str]:
    """The kinds of GPU that the installed PyTorch was built for, by its `version.py`."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return set()
    with contextlib.suppress(OSError, ValueError):
        text = Path(spec.origin).with_name("version.py").read_text()
        kinds = re.findall(r"""^(cuda|hip|xpu)\b[^=\n]*= *['"]""", text, re.MULTILINE)
        return {*kinds, *["mps"] * (sys.platform == "darwin")}
    return {*_DRIVERS, "mps"}  # only an import can tell


def find_gpu() -> str | None:
    """Its PyTorch device: "cuda" (also for ROCm), "xpu" or "mps"."""
    if sys.modules.get("torch") is None and not ((found := drivers()) and found & torch_builds()):
        return None
    import torch

    apis = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((name for name, api in apis.items() if api.is_available()), None)
