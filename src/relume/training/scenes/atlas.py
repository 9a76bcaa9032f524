"""All of a scene's textures and their mip levels in one picture, for filtered look-ups."""

import cv2
import numpy as np

from relume.arrays import Array
from relume.training.scenes.textures import SIZE

_SIDES = SIZE >> np.arange(9)
_STARTS = np.r_[0, np.cumsum(_SIDES + 2)]  # each level has a one-texel border that wraps around
_COLUMNS = 8


class Atlas:
    def __init__(self, textures: list[Array]) -> None:
        rows = -(-len(textures) // _COLUMNS)
        self._texels = np.zeros((rows * (SIZE + 2), _COLUMNS * _STARTS[-1], 3), np.uint8)
        for index, texture in enumerate(textures):
            top, left = index // _COLUMNS * (SIZE + 2), index % _COLUMNS * _STARTS[-1]
            for side, start in zip(_SIDES, _STARTS + left, strict=False):
                level = cv2.resize(texture, (side, side), interpolation=cv2.INTER_AREA)
                bordered = cv2.copyMakeBorder(level, 1, 1, 1, 1, cv2.BORDER_WRAP)
                self._texels[top : top + side + 2, start : start + side + 2] = bordered

    def sample(self, index: Array, uv: Array, lod: Array) -> Array:
        """Trilinear look-up of linear colour [H, W, 3] in the textures `index` [H, W]."""
        lod = np.clip(lod, 0, len(_SIDES) - 1.001)
        lower = lod.astype(int)
        top, left = index // _COLUMNS * (SIZE + 2), index % _COLUMNS * _STARTS[-1]
        u, v = np.moveaxis(uv - np.floor(uv), -1, 0)
        taps = []
        for level in (lower, lower + 1):
            x = (left + _STARTS[level] + 0.5 + u * _SIDES[level]).astype(np.float32)
            y = (top + 0.5 + v * _SIDES[level]).astype(np.float32)
            taps.append(cv2.remap(self._texels, x, y, cv2.INTER_LINEAR).astype(np.float32))
        share = (lod - lower).astype(np.float32)[..., None]
        return ((taps[0] + share * (taps[1] - taps[0])) / 255) ** 2.2
