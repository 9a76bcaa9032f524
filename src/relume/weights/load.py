"""Opening a model by name or from a file, which is recognised by its content."""

import os
from pathlib import Path

from relume.errors import RelumeError
from relume.weights import records, resource, store
from relume.weights.model import Model

_SHIPPED = Path(__file__).parent / "shipped"
_ALIASES = {"default": "default-1"}
_MAX_FOREIGN_BYTES = 1 << 30  # the largest known DLL has 266 MB


def _read(path: Path) -> Model:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
    declared = int.from_bytes(start[:8], "little")
    if start[8:] == b"{" and declared < size:
        return store.read(path)
    if start[:2] != b"MZ" and (declared != size or not size):
        raise RelumeError("It is cut short, or not a kind of file that holds weights.")
    if size > _MAX_FOREIGN_BYTES:
        raise RelumeError(f"It has {size} bytes, and the limit is {_MAX_FOREIGN_BYTES}.")
    if declared == size:
        return records.decode(resource.split(memoryview(path.read_bytes())))
    from relume.weights import dll

    return records.decode(resource.split(dll.weight_resource(path.read_bytes())))


def load_model(source: str | os.PathLike[str] = "default") -> Model:
    """Load a shipped model by name, or a file: a Relume model, NVIDIA's DLL or its resource."""
    shipped = {path.stem: path for path in _SHIPPED.glob("*.safetensors")}
    name = _ALIASES.get(source, source) if isinstance(source, str) else ""
    path = shipped.get(name) or Path(source)
    try:
        if not path.is_file():
            names = ", ".join(sorted([*_ALIASES, *shipped]))
            raise RelumeError(f"It is neither a file nor a shipped model ({names}).")
        return _read(path)
    except (OSError, RelumeError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        raise RelumeError(
            f"Cannot load the model {os.fspath(source)}. {cause} Give a shipped model's name, or "
            "an intact Relume .safetensors file, nvngx_dlssnr.dll or weight resource."
        ) from error
