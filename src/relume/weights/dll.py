"""Finding the weights in NVIDIA's DLL, which is only ever read as data."""

import pefile

from relume.errors import RelumeError

# Where a build has both, the original runs the small network by default.
_RESOURCES = ("WEIGHTS_CC_SMALL_FP8", "WEIGHTS_HT")
_RCDATA = 10


def weight_resource(data: bytes) -> memoryview:
    try:
        image = pefile.PE(data=data, fast_load=True)
        image.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_RESOURCE"]])
        tree = getattr(image, "DIRECTORY_ENTRY_RESOURCE", None)
        found = {
            str(entry.name): entry
            for kind in (tree.entries if tree else [])
            if kind.id == _RCDATA
            for entry in kind.directory.entries
        }
        name = next((name for name in _RESOURCES if name in found), None)
        if name is None:
            raise RelumeError(f"It is a DLL with no resource named {' or '.join(_RESOURCES)}.")
        leaf = found[name].directory.entries[0].data.struct
        start = image.get_offset_from_rva(leaf.OffsetToData)
    # pefile leaves out the attributes and entries of a tree that it cannot follow.
    except (pefile.PEFormatError, AttributeError, IndexError) as error:
        raise RelumeError(f"It is a damaged DLL ({error}).") from error
    return memoryview(data)[start : start + leaf.Size]
