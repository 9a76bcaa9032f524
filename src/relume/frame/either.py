"""Steps that NumPy arrays and PyTorch tensors spell differently. Nothing here imports PyTorch.

With these, and what the two libraries share, one text of the per-pixel work runs on either.
"""

import sys
from typing import Any, TypeAlias

import numpy as np

Picture: TypeAlias = Any
"""A NumPy array, or a tensor on any device."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def library(picture: Picture) -> Any:
    return sys.modules["torch"] if is_tensor(picture) else np


def type_name(picture: Picture) -> str:
    return str(picture.dtype).removeprefix("torch.") if is_tensor(picture) else picture.dtype.name


def converted(picture: Picture, kind: str) -> Picture:
    """Contiguous, and of the named type. It is copied only if it has to be."""
    if is_tensor(picture):
        return picture.to(getattr(library(picture), kind)).contiguous()
    return np.asarray(picture, kind, order="C")


def contiguous(picture: Picture) -> Picture:
    return converted(picture, type_name(picture))


def copied(picture: Picture) -> Picture:
    return picture.clone() if is_tensor(picture) else picture.copy()


def beside(picture: Picture, values: Picture) -> Picture:
    """A small NumPy array, in the library and on the device of `picture`."""
    return library(picture).asarray(values, device=picture.device)


def taken(picture: Picture, places: Picture, axis: int) -> Picture:
    """The rows (axis 0) or columns (1) that a NumPy array of indices names."""
    if is_tensor(picture):
        return picture.index_select(axis, beside(picture, places))
    return picture.take(places, axis)


def to_numpy(picture: Picture) -> Picture:
    return picture.numpy(force=True) if is_tensor(picture) else picture
