"""From the tracer's linear AOVs to a pair: a game's post-processing, and the target's light.

Images are [1, C, H, W]. Nothing here reads a device's values, so a GPU is never waited for.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from relume.arrays import LUMA, Array
from relume.training.scenes.views import View

_STRENGTH = 2.7  # of the traced light's contrast
_TOE = 0.02  # gains act on the level plus this, so that they are defined in the blacks
_DARKEST, _BRIGHTEST, _MOST_TINT = 1.1, 0.55, 0.25  # bounds on the log of the gain
_BLOWN_OUT = 0.82  # the displayed level from which darkening fades out
_HOTTEST = 12  # linear
_SMOKE = 0.4  # linear


class Aovs(NamedTuple):
    """Arbitrary output variables: the tracer's colour passes and G-buffer, in its order."""

    game: Tensor  # linear RGB, as the game shades it
    rich: Tensor  # and under traced light
    normal: Tensor  # x right, y down, z forward; zero for sky
    albedo: Tensor
    emission: Tensor
    coverage: Tensor  # 1 for a clear view of a surface, 0 for sky or fog
    openness: Tensor  # the share of light that nearby things let through
    distance: Tensor  # metres


AOV_CHANNELS = (3, 3, 3, 3, 3, 1, 1, 1)


class Pairs(NamedTuple):
    """uint8 [views, C, H, W]."""

    input: Tensor
    target: Tensor
    normal: Tensor  # -1..1
    depth: Tensor  # (log2(metres) + 2) / 12
    occlusion: Tensor  # the openness
    hud: Tensor  # opacity


def upload(array: Array, device: torch.device) -> Tensor:
    tensor = torch.tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def levels(image: Tensor) -> Tensor:
    return (image.clamp(0, 1) * 255 + 0.5).to(torch.uint8)


def _luma(rgb: Tensor) -> Tensor:
    red, green, blue = LUMA.tolist()
    return rgb[:, :1] * red + rgb[:, 1:2] * green + rgb[:, 2:] * blue


def _peak(rgb: Tensor) -> Tensor:
    return rgb.amax(1, keepdim=True)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start)).clamp(0, 1)


def _soft_clip(x: Tensor, bound: Tensor | float) -> Tensor:
    return bound * (x / bound).tanh()


@functools.lru_cache(64)
def _gaussian(side: int, sigma: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device, dtype=torch.float32)
    weights = ((places[:, None] - places) / sigma).square().mul(-0.5).softmax(1)
    return weights * (weights > 1e-12)  # a CPU is slow on denormal numbers


def _blur(image: Tensor, weights: dict[float, float]) -> Tensor:
    """A weighted sum of Gaussian blurs by sigma, of 4 or more, made at a quarter of the size."""
    small = functional.avg_pool2d(image, 4, ceil_mode=True)
    total = torch.zeros_like(small)
    for sigma, weight in weights.items():
        down, across = (_gaussian(side, sigma / 4, small.device) for side in small.shape[2:])
        total += weight * (down @ small @ across.T)
    return functional.interpolate(total, image.shape[2:], mode="bilinear")


def _relight(game: Tensor, rich: Tensor, coverage: Tensor) -> Tensor:
    """`game` under a bounded gain towards `rich`, which keeps each large area's brightness.

    Traced light lifts, greys or darkens a frame as a whole. A network learns that first, and its
    image looks graded and not lit.
    """
    level = _luma(game) + _TOE

    def surround(x: Tensor) -> Tensor:
        """The mean over the surfaces near by, weighted by their brightness."""
        sums = _blur(torch.cat([x * level, level], 1) * coverage, {70: 0.5, 200: 0.5})
        return sums[:, :-1] / (sums[:, -1:] + 1e-4)

    change = ((rich + _TOE) / (game + _TOE)).log()
    change = (change - surround(change) * coverage) * _STRENGTH
    grey = _luma(change)
    darkest = _DARKEST * (0.3 + 0.7 * _ramp(_blur(level, {8: 1}), 0, 0.3))  # blacks keep detail
    bound = torch.where(grey < 0, darkest, _BRIGHTEST)
    gain = (_soft_clip(grey, bound) + _soft_clip(change - grey, _MOST_TINT)).exp()
    gain = gain / (1 + coverage * (surround(_luma(gain)).clamp(min=0.5) - 1))
    gain = gain / (1 + _peak(game).square() * (gain - 1).clamp(min=0))  # a shoulder
    return ((game + _TOE) * gain - _TOE).clamp(0, 1)


def _glow(game: Tensor, emission: Tensor, reflectance: Tensor, coverage: Tensor) -> Tensor:
    """The light of what glows, on the surfaces around and in the air, in squared levels.

    Only what is seen to glow counts, so it is spread on the screen and not traced. Bright, vivid
    surfaces glow a little too.
    """
    peak = _peak(game)
    vivid = _ramp(peak, 0.65, 0.95) * (1 - game.amin(1, keepdim=True) / (peak + 1e-3))
    glowing = _ramp(_peak(emission), 0, 0.5) * _ramp(peak, 0.35, 0.75)
    source = game.square() * torch.maximum(glowing, 0.12 * vivid * coverage)
    spill = _blur(source, {10: 2, 28: 3.5, 75: 4.5})
    spill = spill / (1 + 1.5 * _peak(spill))
    halo = source / (1 + 8 * _blur(_peak(source), {30: 1}))  # or a large source would turn hazy
    return 2.2 * spill * reflectance * (1 - glowing) + _blur(halo, {5: 0.3, 16: 0.45, 45: 0.25})


def _compress(image: Tensor, finest_step: float) -> Tensor:
    """As JPEG or a video codec leaves it: 4:2:0 chroma, and luma quantised in 8x8 DCT blocks."""
    height, width = image.shape[2:]
    image = functional.pad(image, (0, -width % 8, 0, -height % 8), "replicate")
    luma, k = _luma(image), torch.arange(8.0, device=image.device)
    chroma = functional.avg_pool2d(image - luma, 2)
    chroma = functional.interpolate(chroma, scale_factor=2, mode="bilinear")
    dct = functional.normalize(torch.cos((k + 0.5) * k[:, None] * math.pi / 8), dim=1)
    steps = finest_step * (1 + 0.45 * (k + k[:, None]))
    blocks = luma.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    blocks = dct.T @ ((dct @ blocks @ dct.T / steps).round() * steps) @ dct
    return (blocks.transpose(3, 4).reshape(luma.shape) + chroma)[..., :height, :width]


class PostProcess:
    """A view's game image on its way to the screen. Other images can go the same way."""

    def __init__(self, view: View, game: Tensor, emission: Tensor) -> None:
        self._style = style = view.style
        noise = torch.Generator(game.device).manual_seed(style.seed)

        def white_noise() -> Tensor:
            return torch.randn(game[:, :1].shape, generator=noise, device=game.device)

        self._exposure = style.key / (_luma(game.clamp(0, _HOTTEST)).clamp(max=1).mean() + 0.01)
        self._lift = emission * (style.emission_exposure - self._exposure).clamp(min=0)
        heat = _peak(emission * self._exposure + self._lift).clamp(max=1.5)
        self._lift += heat.square() * style.white_heat
        self._smoke = self._bloom = self._opacity = torch.zeros_like(heat)
        if style.smoke:
            density = _blur(white_noise(), {26: 90}) - style.smoke_threshold
            self._smoke = (density.clamp(0, 1) * style.smoke).square()
        if style.bloom:
            self._bloom = _blur((self._expose(game) - 0.8).clamp(0, 2), {13: style.bloom})
        self._shown = self.tone_map(game)
        self._softened = frame = self._soften(self._shown)
        if view.hud is not None:
            hud = upload(view.hud, game.device).permute(2, 0, 1)[None] / 255
            self._opacity, frame = hud[:, 3:], frame.lerp(hud[:, :3], hud[:, 3:])
        if style.compression:
            frame = _compress(frame, style.compression)
        self.frame = frame + white_noise() * style.grain if style.grain else frame

    def _expose(self, linear: Tensor) -> Tensor:
        exposed = linear.clamp(0, _HOTTEST) * self._exposure + self._lift
        return exposed + self._smoke * (_SMOKE - exposed)

    def tone_map(self, linear: Tensor) -> Tensor:
        """With the game image's exposure, smoke, bloom and grade."""
        style, x = self._style, self._expose(linear) + self._bloom
        x = x.clamp(max=1).lerp(1 - torch.exp(-1.4 * x), style.filmic)
        x = ((x + 1e-5).log() * (style.contrast / 2.2)).exp()
        return _luma(x).lerp(x, style.saturation).clamp(0, 1)

    def _soften(self, shown: Tensor) -> Tensor:
        if not self._style.softness:
            return shown
        blurred = functional.avg_pool2d(functional.pad(shown, (1,) * 4, "replicate"), 3, 1)
        return shown.lerp(blurred, self._style.softness)

    def finish(self, shown: Tensor) -> Tensor:
        """A tone-mapped image, with the frame's softness, HUD, compression marks and grain."""
        free = (1 - 2 * self._opacity).clamp(min=0)  # a HUD that is over half opaque stays as it is
        return self.frame + (self._soften(shown) - self._softened) * free

    def _target(self, aovs: Aovs) -> Tensor:
        game, coverage = self._shown, aovs.coverage * (1 - self._smoke)
        lit = _relight(game, self.tone_map(aovs.rich), coverage).square()
        # A surface sends back its albedo, but never much more than it shows of its own.
        reflectance = torch.minimum(aovs.albedo, 4 * game.square() + 0.15 * aovs.albedo)
        emission = aovs.emission * self._exposure + self._lift
        glow = _glow(game, emission, reflectance * aovs.openness, coverage)
        target = (1 - (1 - lit) * (-glow).exp()).sqrt()
        # What is blown out, such as lamps, lava and white, must not turn grey.
        blown = _ramp(_peak(game), _BLOWN_OUT, 1)
        return target - (target - game).clamp(max=0) * blown.square() * (3 - 2 * blown)

    def pair(self, aovs: Aovs) -> Pairs:
        return Pairs(
            levels(self.frame),
            levels(self.finish(self._target(aovs))),
            levels(aovs.normal / 2 + 0.5),
            levels((aovs.distance.log2() + 2) / 12),
            levels(aovs.openness),
            levels(self._opacity),
        )
