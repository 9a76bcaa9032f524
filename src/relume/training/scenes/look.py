"""Composing a view's pictures, above all the target: the light and relief that a frame gives away.

Full path tracing differs from a game's frame mostly by light whose cause is off screen, and a model
regressed on it learns almost nothing. Every effect in the target has its cause in the picture.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from relume.arrays import LUMA, Array
from relume.training.lamps import spill
from relume.training.scenes.game import Shading
from relume.training.scenes.light import shrink
from relume.training.scenes.tracer import Surface


def _blur(picture: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(picture, (0, 0), sigma).reshape(picture.shape)


def encode(linear: Array) -> Array:
    if not np.isfinite(linear).all():
        raise FloatingPointError("A rendered picture holds NaN or infinity.")
    return np.round(np.clip(linear, 0, 1) ** (1 / 2.2) * 255).astype(np.uint8)


@dataclass(frozen=True)
class View:
    """A shaded surface, at `samples` x `samples` points a pixel. Pictures are in linear light."""

    surface: Surface
    shading: Shading
    samples: int

    def _seen(self, light: Array) -> Array:
        return shrink(light * self.shading.clarity, self.samples)

    def _lit(self, shadow: Array | None) -> Array:
        key = self.shading.key if shadow is None else self.shading.key * shadow
        return self._seen(self.surface.albedo * (key + self.shading.fill))

    def _unlit(self) -> tuple[Array, Array]:
        """What lamps emit, and the haze."""
        glow = self._seen(self.surface.albedo * self.surface.emission[..., None])
        return glow, shrink(self.shading.haze, self.samples)

    def albedo(self) -> Array:
        return self._seen(self.surface.albedo)

    def frame(self, baked: Array | float = 1.0) -> Array:
        """The game's picture. `baked` is its own ambient occlusion."""
        lit = self._lit(self.shading.shadow)
        return lit * baked + self._seen(self.shading.shine) + sum(self._unlit())

    def traced(self, light: Array) -> Array:
        """The picture under path-traced `light`, exposed like the game's."""
        lit = self._seen(self.surface.albedo * self.shading.patches) * light
        exposure = (self._lit(self.shading.shadow) ** 0.5).sum() / ((lit**0.5).sum() + 1e-6)
        return lit * exposure**2 + self._seen(self.shading.shine) + sum(self._unlit())

    def _relief(self) -> Array:
        """Shading of the texture read as a height map, lit from the upper left.

        The height is the texture over its own blurred self. It has no geometric edges, so the model
        learns to deepen materials and to leave outlines without halos.
        """
        surface = self.surface
        ratio = (surface.albedo @ LUMA + 0.004) / (surface.mean_albedo @ LUMA + 0.004)
        height = shrink(0.55 * np.tanh(np.log(ratio) / 0.55) * surface.hit, self.samples)[..., 0]
        # Most of the weight is on forms a few pixels wide: lifting single pixels only adds grit.
        fine, broad = _blur(height, 0.8), _blur(height, 2.2)
        down, right = np.gradient(1.2 * fine + 1.0 * broad)
        return np.exp(0.35 * fine - 0.05 * broad + 1.3 * down + 0.5 * right)[..., None]

    def target(self, contact: Array, shadow: Array) -> Array:
        lit, (glow, haze), relief = self._lit(shadow), self._unlit(), self._relief()
        ambient = (self._seen(self.surface.albedo * self.shading.fill) + 1e-6) / (lit + 1e-6)
        # Bounced light opens up what is dim, and the sky favours what faces it.
        fill = 1 + 0.25 / (1 + (lit @ LUMA / 0.03))[..., None]
        sky = 1 + 0.12 * shrink(self.surface.normal[..., 1], self.samples)
        gain = 1.24 * fill * sky * contact ** (1.8 + 1.2 * ambient) * relief
        # The shoulder keeps added light from clipping what the frame still showed.
        brightest = np.minimum(lit.max(-1, keepdims=True), 1)
        rich = lit * gain / (1 + brightest * np.maximum(gain - 1, 0))
        # Glossy things mirror their surroundings where they turn away.
        grazing = (1 + (self.surface.normal * self.surface.view).sum(-1)).clip(0, 1) ** 4
        sheen = self._seen(self.shading.fill * (0.3 * self.surface.gloss * grazing)[..., None])
        shine = (1.5 * self._seen(self.shading.shine) + sheen) * contact**2 * relief**2
        on_surfaces, in_air = spill(glow, (self.albedo() + 0.1) * contact)
        return rich + shine + glow + haze + on_surfaces + in_air
