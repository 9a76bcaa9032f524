"""Finding the weights in NVIDIA's DLL, which is only ever read as data.

pefile reads the headers. Its walk of the resource tree decodes every name in full, which a small
damaged file can stretch to minutes, so the three levels (type, name, language) are walked here.
"""

import logging
import mmap
import struct

import pefile

from relume.errors import RelumeError
from relume.models.importers.container import RESOURCES

_RESOURCE_DIRECTORY, _RCDATA = 2, 10
_FLAG = 1 << 31  # on a key that points to a name, and on a target that is another node
_NAME_LETTERS = 80  # that are read of each name
_log = logging.getLogger("relume")


def _entries(tree: memoryview, node: int) -> dict[int, int]:
    """Where each key of a node leads."""
    count = sum(struct.unpack_from("<12xHH", tree, node))
    pairs = struct.unpack_from(f"<{2 * count}I", tree, node + 16)
    return {key: target % _FLAG for key, target in zip(pairs[::2], pairs[1::2], strict=True)}


def _name(tree: memoryview, position: int) -> str:
    letters = min(struct.unpack_from("<H", tree, position)[0], _NAME_LETTERS)
    return str(tree[position + 2 : position + 2 + 2 * letters], "utf-16-le", "replace")


def _spans(data: bytes | mmap.mmap) -> dict[str, tuple[int, int]]:
    """The start and length of each resource that holds a known network."""
    image = pefile.PE(data=data, fast_load=True)
    address = image.OPTIONAL_HEADER.DATA_DIRECTORY[_RESOURCE_DIRECTORY].VirtualAddress
    if not address:
        return {}
    tree = memoryview(data)[image.get_offset_from_rva(address) :]
    kinds = _entries(tree, 0)
    entries = _entries(tree, kinds[_RCDATA]) if _RCDATA in kinds else {}
    nodes = {_name(tree, key - _FLAG): node for key, node in entries.items() if key >= _FLAG}
    unknown = (n for n in nodes if n.startswith("WEIGHTS_") and n not in RESOURCES.values())
    for name in sorted(unknown)[:8]:
        _log.warning("The DLL has a resource %r, a network that Relume does not know.", name)
    spans = {}
    for name in nodes.keys() & RESOURCES.values():
        leaf, *_ = _entries(tree, nodes[name]).values()  # whatever its language
        address, length = struct.unpack_from("<II", tree, leaf)
        spans[name] = image.get_offset_from_rva(address), length
    return spans


def weight_resources(data: bytes | mmap.mmap) -> dict[str, memoryview]:
    """By network, with the original's default first."""
    try:
        spans = _spans(data)
    # pefile leaves out the attributes and entries of headers that it cannot follow.
    except (pefile.PEFormatError, AttributeError, IndexError, ValueError, struct.error) as error:
        raise RelumeError(f"It is a damaged DLL, or one cut short ({error}).") from error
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
