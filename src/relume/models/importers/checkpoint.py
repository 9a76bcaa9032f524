"""DLSS5-Pytorch's checkpoints. They are pickles, so only PyTorch's restricted loader reads them."""

import functools
import pickletools
import warnings
import zipfile
from pathlib import Path
from typing import Any

from relume.arrays import Array
from relume.errors import RelumeError, require
from relume.models.importers import records
from relume.models.importers.container import (
    NETWORKS,
    Container,
    assemble,
    check_bytes,
    check_sha256,
    check_shape,
    identify,
    narrowest,
)
from relume.models.importers.records import TOKENS
from relume.models.renderer.layout import NVIDIA_71, Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES, Block, blocks_of

_MAX_PICKLE_BYTES = 1 << 21  # the list of tensors and the notes; 793 tensors take 0.1 MB
_MATRICES = FP8_MATRICES | {"adapter", "head"}
_NAMES = {
    "adapter": "input_adapter",
    "up": "up_projection",
    "down": "down_projection",
    "up_scale": "input_scale",
    "skip_scale": "transition_scale",
    "ffn_skip": "ffn_scale",
    "prior": "bias",
    "attention_skip": "attn_scale",
}
_SPLIT_NAMES = {"w0": "w1", "w1": "w2", "w2": "w3", "w3": "w4"}
# The small network's tensors go by the number of the large network's block of the same kind.
_SMALL_NUMBERS = [0, 1, 4, 5, 8, 9, 14, 15, 22, 23, *range(30, 41)]
_SMALL_NUMBERS += [47, 48, 55, 56, 61, 62, 65, 66, 69, 70]
_BLEND_SCALE = "blocks.70.blend_scale"


def _is_plain(name: str) -> bool:
    """Whether tensors and plain data need this global of a pickle."""
    module, _, attribute = name.partition(" ")
    if module in ("torch", "torch.storage"):  # a storage's class, an element type or a shape
        return attribute.endswith(("Storage", "Size")) or attribute.islower()
    if module == "torch._utils":
        return attribute.startswith(("_rebuild_tensor", "_rebuild_parameter"))
    return name == "collections OrderedDict"


def check_archive(path: Path) -> None:
    """Refuse what would run code or fill the memory, before PyTorch is imported."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            check_bytes("Unpacked, it", sum(entry.file_size for entry in entries))
            pickles = [entry for entry in entries if entry.filename.lower().endswith("/data.pkl")]
            if len(pickles) != 1:
                raise RelumeError("It is a ZIP archive, but no PyTorch checkpoint. Unpack it.")
            check_bytes("Its list of tensors", pickles[0].file_size, _MAX_PICKLE_BYTES)
            with archive.open(pickles[0]) as file, warnings.catch_warnings(action="ignore"):
                steps = list(pickletools.genops(file.read(_MAX_PICKLE_BYTES)))
    except RelumeError:
        raise
    except Exception as error:  # zipfile and each of its codecs fail in their own ways
        raise RelumeError(f"It is a damaged ZIP archive ({str(error)[:200]}).") from error
    for opcode, argument, _ in steps:
        if opcode.name in ("GLOBAL", "INST", "STACK_GLOBAL") and not _is_plain(str(argument)):
            called = str(argument or "a function")[:80]
            raise RelumeError(
                f"Its pickle asks for {called!r}, and Relume runs no code from files."
            )


def _unpickle(path: Path) -> object:
    require("torch", "torch")
    import torch

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        # PyTorch's own message advises turning the restriction off.
        raise RelumeError(
            f"It is damaged, or holds more than tensors and plain data ({type(error).__name__})."
        ) from error


def _tensors(checkpoint: object, section: str) -> dict[str, Any]:
    import torch

    found = checkpoint.get(section) if isinstance(checkpoint, dict) else None
    if not isinstance(found, dict):
        return {}
    for name, tensor in found.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise RelumeError(f"Its {section} holds something other than named tensors.")
    return found


def _from_records(tensors: dict[str, Any], metadata: object) -> RendererModel:
    identify("Record", tensors, records.roster)
    for name, tensor in tensors.items():
        if str(tensor.dtype) != "torch.uint8" or tensor.ndim != 1:
            raise RelumeError(f"Record {name} is not a flat tensor of uint8.")
    records.check_lengths({name: len(tensor) for name, tensor in tensors.items()})
    payloads = {name: tensors[name].contiguous().numpy().data for name in sorted(tensors)}
    hashes = metadata.get("native_record_sha256") if isinstance(metadata, dict) else None
    if isinstance(hashes, dict):
        for name in sorted(payloads.keys() & hashes.keys()):
            check_sha256(f"Record {name}", payloads[name], hashes[name])
    return records.decode(payloads)


@functools.cache
def _parameters(layout: Layout) -> dict[str, tuple[Block, str]]:
    found: dict[str, tuple[Block, str]] = {}
    for block in blocks_of(layout):
        number = block.index if layout == NVIDIA_71 else _SMALL_NUMBERS[block.index]
        names = _NAMES | (_SPLIT_NAMES if block.ffn == "split" else {})
        if block.entry == "merge":
            names["skip_scale"] = "adapter_scale"
        found |= {f"blocks.{number}.{names.get(p, p)}": (block, p) for p in block.shapes()}
    return found


def _array(name: str, tensor: Any, *, may_be_fp8: bool) -> Array:
    import torch

    if tensor.dtype == torch.float8_e4m3fn and may_be_fp8:
        return tensor.view(torch.uint8).numpy()
    if not tensor.is_floating_point():
        raise RelumeError(f"Tensor {name} is {tensor.dtype}, not a floating-point type.")
    return (tensor if tensor.dtype == torch.float16 else tensor.float()).detach().numpy()


def _from_state(state: dict[str, Any]) -> RendererModel:
    network = identify("Tensor", state, lambda layout: [*_parameters(layout), _BLEND_SCALE])
    tensors = {}
    for name, (block, parameter) in _parameters(NETWORKS[network]).items():
        shape, matrix = block.shapes()[parameter], parameter in _MATRICES
        wanted = (*shape[:-2], shape[-1], shape[-2]) if matrix else shape
        check_shape(name, state[name].shape, wanted)
        stored = _array(name, state[name], may_be_fp8=parameter in FP8_MATRICES)
        stored = narrowest(parameter, stored)
        if parameter == "prior":  # its queries go row by row, and its keys by slot
            stored = stored[:, TOKENS]
        tensors[block.key(parameter)] = (stored.mT if matrix else stored).copy()
    check_shape(_BLEND_SCALE, state[_BLEND_SCALE].shape or (1,), (1,))
    blend_scale = _array(_BLEND_SCALE, state[_BLEND_SCALE], may_be_fp8=False).item()
    return assemble(network, tensors, blend_scale, {})


def read(path: Path) -> Container:
    check_archive(path)
    checkpoint: Any = _unpickle(path)
    try:
        if native := _tensors(checkpoint, "native_records"):
            return Container("pytorch", _from_records(native, checkpoint.get("metadata")), path)
        if state := _tensors(checkpoint, "state_dict"):
            return Container("pytorch", _from_state(state), path)
    except RuntimeError as error:  # an element type or a view that PyTorch cannot convert
        raise RelumeError(f"One of its tensors is unreadable ({str(error)[:200]}).") from error
    raise RelumeError("It is a PyTorch file with neither native_records nor a state_dict.")
