"""Checking the arrays and tensors that a caller hands to the renderer."""

import numpy as np

from relume.errors import RelumeError
from relume.frame.either import (
    Picture,
    contiguous,
    converted,
    copied,
    is_tensor,
    library,
    type_name,
)
from relume.limits import check_size

_WHITES = {"uint8": 255, "uint16": 65535, "float32": 1}


def _is_picture(value: Picture, *types: str) -> bool:
    """Whether it is a dense array or tensor, not empty, of a type whose name starts with one."""
    if is_tensor(value):
        dense = value.layout == library(value).strided and not (value.is_meta or value.is_nested)
    else:
        dense = isinstance(value, np.ndarray)
    return dense and type_name(value).startswith(types) and 0 not in value.shape


def _describe(value: Picture) -> str:
    if isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_nested):
        return f"{value.dtype} of shape {list(value.shape)}"
    return repr(value) if isinstance(value, str) else f"a {type(value).__name__}"


def white_of(picture: Picture) -> int:
    return _WHITES.get(type_name(picture), 1)


def checked_frame(frame: Picture, name: str = "frame") -> Picture:
    if not (_is_picture(frame, *_WHITES) and frame.shape[2:] in ((3,), (4,))):
        raise RelumeError(
            f"The {name} is {_describe(frame)}. Give a NumPy array or a tensor of shape "
            "[height, width, 3 or 4] that is uint8, uint16, or float32 in 0..1."
        )
    check_size(f"The {name}", frame.shape[1], frame.shape[0])
    return contiguous(frame)


def fitted_backbuffer(given: Picture, frame: Picture) -> Picture:
    """With the shape and type of `frame`, whose alpha stands in if it has none."""
    if given.shape[:2] != frame.shape[:2]:
        raise RelumeError(
            f"The backbuffer is {given.shape[1]}x{given.shape[0]}, and the frame is "
            f"{frame.shape[1]}x{frame.shape[0]}. Capture both at one size."
        )
    if (given.shape, given.dtype) == (frame.shape, frame.dtype):
        return given
    values = converted(given[..., : frame.shape[2]], "float32") / white_of(given)
    if type_name(frame) != "float32":
        values = library(values).nan_to_num(values).clip(0, 1) * white_of(frame) + 0.5
    fitted = copied(frame)
    fitted[..., : values.shape[2]] = values
    return fitted


def checked_motion(motion: Picture) -> Picture:
    if not (_is_picture(motion, "float", "bfloat", "int") and motion.shape[2:] == (2,)):
        raise RelumeError(
            f"The motion is {_describe(motion)}. Give an array of shape [height, width, 2] in "
            'pixels, "estimate" or None.'
        )
    check_size("The motion", motion.shape[1], motion.shape[0])
    vectors = converted(motion, "float32")
    if not library(vectors).isfinite(vectors).all():
        raise RelumeError("The motion holds NaN or infinity. Replace unknown vectors with zero.")
    return vectors


def checked_plane(name: str, plane: Picture) -> Picture:
    """As [H, W]."""
    if not (
        _is_picture(plane, "float", "bfloat", "int", "uint")
        and plane.ndim >= 2
        and plane.shape[2:] in ((), (1,))
    ):
        raise RelumeError(
            f"The {name} is {_describe(plane)}. Give numbers of shape [height, width], or None."
        )
    return plane.reshape(plane.shape[:2])


def _with_channels(name: str, picture: Picture) -> Picture:
    if not (
        _is_picture(picture, *_WHITES, "float", "bfloat", "bool")
        and picture.ndim >= 2
        and picture.shape[2:] in ((), (1,), (3,), (4,))
    ):
        raise RelumeError(
            f"The {name} is {_describe(picture)}. Give an array of shape [height, width], with "
            "1, 3 or 4 channels, that is bool, uint8, uint16, or float in 0..1."
        )
    check_size(f"The {name}", picture.shape[1], picture.shape[0])
    return library(picture).atleast_3d(picture)


def _shares(name: str, picture: Picture) -> Picture:
    shares = converted(picture, "float32")
    if white_of(picture) != 1:
        shares /= white_of(picture)
    elif not (shares.min() >= 0) & (shares.max() <= 1):
        raise RelumeError(f"The {name} has values outside 0..1. Scale or clip it to that range.")
    return shares


def checked_mask(mask: object) -> Picture:
    """As [H, W, 3] float32. One channel stands for all three."""
    shares = _shares("mask", _with_channels("mask", mask)[..., :3])
    return shares if shares.shape[2] == 3 else library(shares).concatenate([shares] * 3, axis=2)


def checked_ui(ui: object) -> Picture:
    """Its opacity, as [H, W] float32: its alpha, or failing that its first channel."""
    picture = _with_channels("ui", ui)
    return _shares("ui", picture[..., 3 if picture.shape[2] == 4 else 0])
