"""Opening a model by name or from a file, which is recognised by its content."""

import os
from pathlib import Path

from relume.errors import RelumeError
from relume.weights import records, resource, store
from relume.weights.model import Model

_SHIPPED = Path(__file__).parent / "shipped"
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


def shipped_models() -> dict[str, Path]:
    """By name. A name without its number, such as `default`, stands for the highest."""
    paths = {path.stem: path for path in _SHIPPED.glob("*-[0-9]*.safetensors")}
    oldest_first = sorted(paths, key=lambda name: (len(name), name))
    return paths | {name.rpartition("-")[0]: paths[name] for name in oldest_first}


def load_model(source: str | os.PathLike[str] = "default") -> Model:
    """Load a shipped model by name, or a file: a Relume model, NVIDIA's DLL or its resource."""
    shipped = shipped_models()
    path = shipped.get(source if isinstance(source, str) else "") or Path(source)
    try:
        if not path.is_file():
            names = ", ".join(sorted(shipped))
            raise RelumeError(f"It is neither a file nor a shipped model ({names}).")
        return _read(path)
    except (OSError, RelumeError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        raise RelumeError(
            f"Cannot load the model {os.fspath(source)}. {cause} Give a shipped model's name, or "
            "an intact Relume .safetensors file, nvngx_dlssnr.dll or weight resource."
        ) from error
