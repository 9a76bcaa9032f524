"""The batches of `samples.py`, made on the device from pairs that are traced there.

The host draws the random choices and never waits for the device. Pictures here are [C, H, W].
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from relume.arrays import Array
from relume.backends import passes as lane
from relume.backends.torch.renderer import Network
from relume.models.registry import as_renderer
from relume.models.renderer.layout import INPUT_CHANNELS
from relume.training import recurrence
from relume.training.augment import Framing, Grade
from relume.training.live import HUD, INPUT, NORMAL, OCCLUSION, TARGET, LivePairs
from relume.training.recipe import Recipe
from relume.training.samples import PAN, faulty_motion
from relume.training.scenes.post import upload
from relume.training.team import Team
from relume.training.tuning import has_bf16


def _blurred(picture: Tensor, sigma: float) -> Tensor:
    reach = math.ceil(4 * sigma)
    places = torch.arange(-reach, reach + 1, device=picture.device) / sigma
    taps = (-0.5 * places.square()).softmax(0).view(1, 1, 1, -1)
    padded = F.pad(picture[:, None], (reach,) * 4, "reflect")
    return F.conv2d(F.conv2d(padded, taps), taps.mT)[:, 0]


def framed(pair: Tensor, framing: Framing) -> Tensor:
    """As `Framing.apply`."""
    cut = pair[:, framing.window[0], framing.window[1]]
    cut = (cut if framing.flip > 0 else cut.flip(2)) / 255
    if cut.shape[1] != framing.side:
        shrinks = cut.shape[1] > framing.side
        mode = "bilinear" if shrinks else "bicubic"
        cut = F.interpolate(cut[None], framing.side, mode=mode, antialias=shrinks)[0]
    cut[NORMAL].mul_(2).sub_(1)[0].mul_(framing.flip)
    return cut


def graded(pictures: Tensor, grade: Grade) -> Tensor:
    """As `Grade.apply`, to each three channels."""
    if grade.sharpening:
        pictures = pictures.lerp(_blurred(pictures, 1.2), -grade.sharpening)
    mixed = upload(grade.matrix, pictures.device) @ pictures.unflatten(0, (-1, 3)).flatten(2)
    return mixed.clamp_(1e-6, 1).pow_(grade.gamma).reshape(pictures.shape)


def with_sliders(frame: Tensor, target: Tensor, tone: float, structure: float) -> Tensor:
    """As `augment.with_sliders`."""
    result = frame.lerp(target, structure)
    if tone != structure:
        result += (tone - structure) * _blurred(target - frame, 4)
    return result.clamp_(0, 1)


def lanes_of(colour: Tensor, sliders: Tensor, random: torch.Generator) -> Tensor:
    """As `make_lanes` without history, from [B, H, W, 3] and tone and structure, [B, 1, 1, 2]."""
    rest = colour.new_zeros((len(colour), 1, 1, INPUT_CHANNELS))
    rest[..., lane.ONE].fill_(1)
    rest[..., lane.AUTO_MASK].fill_(-1)
    rest[..., lane.TONE : lane.STRUCTURE + 1] = sliders
    lanes = rest.repeat(1, *colour.shape[1:3], 1)
    lanes[..., lane.NOISE] = torch.randn(colour.shape, generator=random, device=colour.device)
    lanes[..., lane.COLOUR] = lanes[..., lane.HISTORY] = lane.centre(colour)
    return lanes


@dataclass
class _Shot:
    """An augmented pair, a little larger than the crop."""

    layers: Tensor
    tone: float
    structure: float
    corner: Array | None = None  # x and y of the last crop
    past: Tensor | None = None  # the model's output for it, and its target


class LiveSampler:
    def __init__(self, pairs: LivePairs, recipe: Recipe, team: Team) -> None:
        self._pairs, self._recipe, self._team = pairs, recipe, team
        self._random, self._shots = torch.Generator(team.device), list[_Shot]()
        self._teacher = None
        if recipe.teacher:
            model = as_renderer(recipe.teacher)
            self._teacher = Network.from_model(model, model.precision).to(team.device)

    @torch.no_grad()
    def _taught(self, frames: list[Tensor], teacher: Network) -> Tensor:
        colour, device = torch.stack(frames).permute(0, 2, 3, 1), self._team.device
        lanes = lanes_of(colour, colour.new_ones(2), self._random)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
            head = teacher(lanes)
        return recurrence.fresh(head, colour).permute(0, 3, 1, 2)

    def _new_shots(self, rng: Generator, count: int, side: int) -> list[_Shot]:
        shots = []
        for _ in range(count):
            pair = self._pairs.choose(rng)
            layers = framed(pair, Framing.choose(rng, np.empty((*pair.shape[1:], 0)), side))
            layers[: TARGET.stop] = graded(layers[: TARGET.stop], Grade.choose(rng))
            sliders = np.clip(rng.uniform(-0.3, 1.2, 2), 0, 1) if rng.random() < 0.25 else (1, 1)
            shots.append(_Shot(layers, float(sliders[0]), float(sliders[1])))
        if self._teacher and shots:
            taught = self._taught([shot.layers[INPUT] for shot in shots], self._teacher)
            for shot, picture in zip(shots, taught, strict=True):
                shot.layers[TARGET].lerp_(picture, 0.5)
        for shot in shots:
            frame, target = shot.layers[INPUT], shot.layers[TARGET]
            if (shot.tone, shot.structure) != (1, 1):
                target.copy_(with_sliders(frame, target, shot.tone, shot.structure))
            frame.mul_(255).round_().div_(255)
        return shots

    def _crops(self, rng: Generator, crop: int) -> dict[str, Tensor]:
        seen, rows = [], []
        for shot in self._shots:
            before = shot.corner
            if before is None or rng.random() < 0.75:
                shot.corner = rng.integers(2 * PAN + 1, size=2)
            assert shot.corner is not None
            x, y = map(int, shot.corner)
            seen.append(shot.layers[:, y : y + crop, x : x + crop])
            motion = faulty_motion(rng, np.zeros(2) if before is None else shot.corner - before)
            trust = before is not None and rng.random() > 0.1
            gain = rng.uniform(0.75, 1.25) if rng.random() < 0.05 else 1
            rows.append([*motion, shot.tone, shot.structure, trust, gain])
        numbers = upload(np.array(rows, np.float32), self._team.device)[:, None, None]
        motions, sliders, trusts, gains = numbers.split([2, 2, 1, 1], -1)
        layers, ones = torch.stack(seen).permute(0, 2, 3, 1), torch.ones_like(gains)
        colour = layers[..., INPUT]
        return {
            "lanes": lanes_of(colour, sliders, self._random),
            "colour": colour,
            "target": layers[..., TARGET],
            "motion": motions.expand(-1, crop, crop, -1),
            "guides": layers[..., NORMAL.start : OCCLUSION.stop],
            "traced": torch.zeros_like(colour),
            "hud": layers[..., HUD].clamp(0, 1),
            "trust": trusts,
            "gain": gains,
            "guided": ones,
            "fidelity": ones,
            "strength": sliders.mean(-1, keepdim=True),
        }

    def batch(self, step: int) -> tuple[list[dict[str, Tensor]], Tensor]:
        """The step's frames, and the output and target [B, H, W, 6] that came before the first."""
        rng = np.random.default_rng([self._recipe.seed, step, self._team.rank])
        self._random.manual_seed(int(rng.integers(2**63)))
        (count, crop), length = self._recipe.shape(step), self._recipe.unrolled(step)
        own = -(-count // self._team.size)
        self._pairs.advance(own * crop**2)
        if self._recipe.shape(step - 1) != (count, crop):
            self._shots = []
        self._shots = [shot for shot in self._shots if rng.random() < 0.2]
        self._shots += self._new_shots(rng, own - len(self._shots), crop + 2 * PAN)
        frames = [self._crops(rng, crop) for _ in range(length)]
        nothing = torch.zeros((crop, crop, 6), device=self._team.device)
        return frames, torch.stack([nothing if s.past is None else s.past for s in self._shots])

    def remember(self, past: Tensor) -> None:
        """Keep the last frame's outputs and targets, as the history of the next step."""
        for shot, pictures in zip(self._shots, past, strict=True):
            shot.past = pictures
