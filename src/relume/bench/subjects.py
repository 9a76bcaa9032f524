"""The models and pictures that are timed."""

from collections.abc import Iterator

import numpy as np

from relume.arrays import Array
from relume.backends.base import FrameInputs
from relume.backends.passes import make_input
from relume.geometry import Size
from relume.models.importers.container import NETWORKS
from relume.models.registry import as_renderer
from relume.models.renderer.model import RendererModel, stand_in

_PATCH = Size(128, 128)


def model_for(source: str) -> RendererModel:
    """The names of NVIDIA's networks mean stand-in weights."""
    if source in NETWORKS:
        return stand_in(NETWORKS[source], f"{source} (stand-in)")
    return as_renderer(source)


def noise_lanes(field: Size) -> Array:
    """One patch, repeated: the network's time does not depend on the picture."""
    colour = np.random.default_rng(0).random((*_PATCH, 3), np.float32)
    patch = make_input(FrameInputs(colour), _PATCH)
    rows, columns = np.ogrid[: field.height, : field.width]
    return patch[rows % _PATCH.height, columns % _PATCH.width]


def camera_step(size: Size, steps: int = 1) -> Array:
    """The affine map from a frame to the one `steps` before it: a pan, a roll and a zoom."""
    import cv2

    middle = size.width / 2, size.height / 2
    step = np.eye(3)
    step[:2] = cv2.getRotationMatrix2D(middle, 0.2, 0.995)
    step[0, 2] += 2.3
    return np.linalg.matrix_power(step, steps)[:2]


def moving_frames(size: Size, count: int) -> Iterator[Array]:
    """Uint8 frames of a camera that moves over detail of every size."""
    import cv2

    rng, scene = np.random.default_rng(0), np.zeros((size.height, size.width, 3), np.float32)
    for grain in (2, 8, 32, 128):
        coarse = rng.random((size.height // grain + 2, size.width // grain + 2, 3), np.float32)
        scene += cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)
    picture, flags = cv2.convertScaleAbs(scene, alpha=64), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for index in range(count):
        matrix = camera_step(size, index)
        yield cv2.warpAffine(picture, matrix, size, flags=flags, borderMode=cv2.BORDER_REFLECT)
