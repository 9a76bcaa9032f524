"""Finding the weights in NVIDIA's DLL, which is only ever read as data."""

import logging
import mmap
import struct

import pefile

from relume.errors import RelumeError
from relume.weights.known import RESOURCES

_RCDATA = 10
_log = logging.getLogger("relume")


def _spans(data: bytes | mmap.mmap) -> dict[str, tuple[int, int]]:
    """The start and length of each resource named WEIGHTS_*."""
    try:
        image = pefile.PE(data=data, fast_load=True)
        image.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
        tree = getattr(image, "DIRECTORY_ENTRY_RESOURCE", None)
        leaves = {
            str(entry.name): entry.directory.entries[0].data.struct
            for kind in (tree.entries if tree else [])
            if kind.id == _RCDATA
            for entry in kind.directory.entries
            if str(entry.name).startswith("WEIGHTS_")
        }
        return {
            name: (image.get_offset_from_rva(leaf.OffsetToData), leaf.Size)
            for name, leaf in leaves.items()
        }
    # pefile leaves out the attributes and entries of a tree that it cannot follow.
    except (pefile.PEFormatError, AttributeError, IndexError, struct.error) as error:
        raise RelumeError(f"It is a damaged DLL ({error}).") from error


def weight_resources(data: bytes | mmap.mmap) -> dict[str, memoryview]:
    """By network, with the original's default first."""
    spans = _spans(data)
    for name in sorted(spans.keys() - RESOURCES.values())[:8]:
        _log.warning("The DLL has a resource %r, a network that Relume does not know.", name[:80])
    found = {}
    for network, name in RESOURCES.items():
        if name in spans:
            start, length = spans[name]
            if start + length > len(data):
                raise RelumeError(
                    f"It is cut short: {name} ends at byte {start + length:,} of {len(data):,}."
                )
            found[network] = memoryview(data)[start : start + length]
    if not found:
        raise RelumeError(f"It is a DLL with no resource named {' or '.join(RESOURCES.values())}.")
    return found
