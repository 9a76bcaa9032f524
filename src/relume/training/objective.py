"""One step's loss: frames unrolled through the model's own history, and every weighted term."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from relume.backends.passes import COLOUR, NOISE
from relume.training import losses, recurrence
from relume.training.critic import Critic, disguise
from relume.training.features import DinoDistance
from relume.training.recipe import Recipe

_SMALL_SHARE = 1 / 9  # the shrunken crops' pixels, as a share of the batch's

Forward = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
Terms = dict[str, Tensor]
Scorer = Callable[[Recipe, Terms, Tensor, Tensor, Tensor], tuple[Terms, Tensor]]


def _planar(pictures: Tensor) -> Tensor:
    """Stored channel by channel, since PyTorch vectorises nothing along three colours."""
    return pictures.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


def _resized(pictures: Tensor, side: int, mode: str) -> Tensor:
    return F.interpolate(pictures.permute(0, 3, 1, 2), side, mode=mode).permute(0, 2, 3, 1)


def score(
    recipe: Recipe, crops: Terms, head: Tensor, moved: Tensor, confidence: Tensor
) -> tuple[Terms, Tensor]:
    """The terms that judge pixels, and the output beside its target. `moved` is those before."""
    colour, target = _planar(crops["colour"]), _planar(crops["target"])
    history, drift = moved[..., :3] * crops["gain"], target - moved[..., 3:] * crops["gain"]
    output = recurrence.picture(_planar(head), colour, history, recipe.blend_scale * confidence)
    terms = {
        "reconstruction": losses.reconstruction(output - target, crops["hud"], crops["fidelity"]),
        "steady": recipe.steady * losses.steadiness(output, history, drift.detach(), confidence),
    }
    if recipe.light:
        terms["light"] = recipe.light * losses.light(output - target, crops["fidelity"])
    if recipe.traced:
        terms["traced"] = recipe.traced * losses.traced(output - colour, _planar(crops["traced"]))
    if recipe.grid:
        terms["grid"] = recipe.grid * losses.grid(output - colour)
    if recipe.energy:
        terms["energy"] = recipe.energy * losses.energy(output - colour, target - colour)
    return terms, torch.cat([output, target], -1)


class Objective:
    def __init__(
        self,
        recipe: Recipe,
        forward: Forward,
        device: torch.device,
        scorer: Scorer = score,
        *,
        static: bool = False,
    ) -> None:
        """If `static`, no shape depends on a tensor's values, so a CUDA graph can hold a step."""
        self._recipe, self._forward, self._score, self._static = recipe, forward, scorer, static
        self._dino = DinoDistance(recipe.feature_model).to(device) if recipe.features else None
        self.critic = Critic().to(device) if recipe.adversarial else None

    def _reprojected(self, crops: dict[str, Tensor], past: Tensor) -> tuple[Tensor, Tensor]:
        if self._static:
            return recurrence.reproject(past, crops["motion"])
        moved, inside = _planar(torch.zeros_like(past)), torch.zeros_like(past[..., :1])
        if (kept := crops["trust"].flatten() > 0).any():  # most crops have no history
            moved[kept], inside[kept] = recurrence.reproject(past[kept], crops["motion"][kept])
        return moved, inside

    def _frame(self, crops: dict[str, Tensor], past: Tensor) -> tuple[Terms, Tensor]:
        moved, inside = self._reprojected(crops, past)
        confidence = inside * crops["trust"]
        lanes = recurrence.with_history(crops["lanes"], moved[..., :3] * crops["gain"], confidence)
        head, guess, overflow = self._forward(lanes)
        terms, pictures = self._score(self._recipe, crops, head, moved, confidence)
        guides = self._recipe.guides * losses.guidance(guess, crops["guides"], crops["guided"])
        return terms | {"guides": guides, "overflow": overflow}, pictures

    def _edit(self, lanes: Tensor, noisy: Tensor) -> Tensor:
        """Of resized `lanes`. Resizing weakens their noise, so they get that of `noisy`."""
        lanes, side = lanes.contiguous().clone(), lanes.shape[1]
        lanes[..., NOISE] = noisy[: len(lanes), :side, :side, NOISE]
        before = lanes[..., COLOUR] * 8 + 0.5
        return recurrence.fresh(self._forward(lanes)[0], before) - before

    def _sizes(self, side: int, crops: dict[str, Tensor], output: Tensor) -> Tensor:
        """How far the tone strays when some crops shrink to `side`, and when one is enlarged."""
        edit, full = output.detach() - crops["colour"], output.shape[1]
        count = max(1, round(len(output) * (full / side) ** 2 * _SMALL_SHARE))
        # Those that are edited most, since a lamp's glow is what gets lost.
        chosen = _resized(edit, 8, "area").square().mean((1, 2, 3)).topk(count).indices
        lanes = crops["lanes"][chosen]
        shrunk = losses.tone(self._edit(_resized(lanes, side, "area"), lanes), edit[chosen])
        least = _resized(lanes[:1], 16 * max(1, full // 64), "area")
        soft = _resized(least, full, "bilinear")
        return (shrunk + losses.tone(self._edit(least, lanes), self._edit(soft, lanes))) / 2

    def __call__(
        self, rng: Generator, frames: list[dict[str, Tensor]], past: Tensor, smaller: int | None
    ) -> tuple[Terms, Tensor]:
        """The weighted terms, and the last frame's output and target."""
        total: Terms = {}
        for crops in frames:
            terms, past = self._frame(crops, past)
            total = {name: total.get(name, 0) + term / len(frames) for name, term in terms.items()}
        output, target = past[..., :3], past[..., 3:].detach()
        if smaller:
            total["sizes"] = self._recipe.sizes * self._sizes(smaller, frames[-1], output)
        if self._dino:  # it costs more than the model, so it sees a quarter of the crops
            some = slice(-max(1, len(output) // 4), None)
            total["features"] = self._recipe.features * self._dino(output[some], target[some])
        if self.critic:
            doubt = F.softplus(-self.critic(disguise(rng, output))) * frames[-1]["strength"]
            total["adversarial"] = self._recipe.adversarial * doubt.mean()
        return total, past.detach()
