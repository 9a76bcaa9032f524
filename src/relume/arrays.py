"""Images as NumPy arrays or PyTorch tensors, [H, W, ...]. Nothing here imports PyTorch.

With the array API, and the few steps here that it lacks or would copy for, one text of the
per-pixel work runs on either.
"""

import sys
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from relume.geometry import Size

Array = NDArray[Any]
"""Any NumPy array; the docstring of the function gives its shape and type."""
AnyArray: TypeAlias = Any
"""A NumPy array, or a tensor on any device."""

LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)  # BT.709
WHITES = {"uint8": 255, "uint16": 65535, "float32": 1}  # of each type that a frame may have


def is_tensor(value: object) -> bool:
    # A program may bar PyTorch by setting this entry to None, which the library does not expect.
    return sys.modules.get("torch") is not None and array_api_compat.is_torch_array(value)


def namespace(image: AnyArray) -> Any:
    """`numpy` or `torch` itself. The wrapper for NumPy would slow every start."""
    return array_api_compat.array_namespace(image, use_compat=False)


def size_of(image: AnyArray) -> Size:
    return Size(image.shape[1], image.shape[0])


def dtype_name(image: AnyArray) -> str:
    return str(image.dtype).removeprefix("torch.") if is_tensor(image) else image.dtype.name


def white_of(image: AnyArray) -> int:
    return WHITES.get(dtype_name(image), 1)


def astype(image: AnyArray, dtype: str) -> AnyArray:
    """Contiguous, and of the named type. It is copied only if it has to be."""
    if is_tensor(image):
        return image.to(getattr(namespace(image), dtype)).contiguous()
    return np.asarray(image, dtype, order="C")


def contiguous(image: AnyArray) -> AnyArray:
    return astype(image, dtype_name(image))


def copy_of(image: AnyArray) -> AnyArray:
    return image.clone() if is_tensor(image) else image.copy()


def as_like(image: AnyArray, values: Array) -> AnyArray:
    """A small NumPy array, in the library and on the device of `image`."""
    return namespace(image).asarray(values, device=image.device)


def take_lines(image: AnyArray, indices: Array, axis: int) -> AnyArray:
    """The rows (axis 0) or columns (1) that a NumPy array of indices names."""
    if is_tensor(image):
        return image.index_select(axis, as_like(image, indices))
    return image.take(indices, axis)


def to_numpy(image: AnyArray) -> AnyArray:
    return image.numpy(force=True) if is_tensor(image) else image
