"""Training the teacher on traced pairs, and writing its pictures as the targets of a new set.

A traced target holds much that no network could tell from the input. The teacher's picture holds
only what it could, so a small network learns from it with far less noise.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write, checksum
from relume.training import checkpoint, photographs
from relume.training.dataset import Layers, read_pair, unmatched
from relume.training.descent import descend, follow
from relume.training.muon import Muon
from relume.training.pairs import HELD_OUT, TRAIN, PairSet
from relume.training.teacher import (
    PATCH,
    UNIT,
    Convolution,
    Teacher,
    edit_of,
    resized,
    working_size,
)
from relume.training.team import Team
from relume.training.tuning import has_bf16

Progress = Callable[[int, int], None]

_BATCH, _CROP = 8, 3 * UNIT
_RATE, _EMA, _SAVE_EVERY = 3e-3, 0.995, 100
_PHOTO_SHARE = 16  # traced pairs to each crop of a photograph
_KEPT = ("normal", "occlusion", "hud", "motion", "input")  # the input last: it marks a whole pair
# Of each cached array: its values along one of the backbone's patches.
_PER_PATCH = {"features": 1, "colour": PATCH, "edit": PATCH // 2, "geometry": PATCH // 8}


@dataclass(frozen=True)
class Lesson:
    """The settings of a teacher's training run."""

    steps: int
    seed: int
    backbone: str


def _tensor(picture: Array) -> Tensor:
    return torch.tensor(picture).permute(2, 0, 1)[None] / 255


class FeatureCache:
    """Each training pair at the teacher's working size, with its features, as one file."""

    def __init__(self, pairs: PairSet, folder: Path, teacher: Teacher) -> None:
        if fault := next(unmatched(pairs), None):
            raise RelumeError(f"{fault} Mend or remove that file.")
        self.names = [name for name in pairs.names(TRAIN) if pairs.path(TRAIN, "target", name)]
        self.pairs, self.folder, self._teacher = pairs, folder, teacher

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    @torch.no_grad()
    def fill(self, progress: Progress) -> None:
        if not self.names:
            raise RelumeError(
                f"{self.pairs.folder} has no targets to train a teacher on. Give a set from "
                "`relume pairs`, or a trained teacher as --teacher."
            )
        for done, name in enumerate(self.names, 1):
            if not self.path(name).exists():
                layers = read_pair(self.pairs, TRAIN, name)
                with atomic_write(self.path(name)) as partial:
                    partial.write_bytes(safetensors.torch.save(self._arrays(layers)))
            progress(done, len(self.names))

    def _arrays(self, layers: Layers) -> dict[str, Tensor]:
        """Each is [H, W, C]. Geometry is the normal, the occlusion, and 1 if those are known."""
        size = working_size(*(max(side, _CROP) for side in layers["input"].shape[:2]))
        colour, target = (resized(_tensor(layers[side]), size) for side in ("input", "target"))
        geometry = torch.zeros(1, 5, size[0] // 8, size[1] // 8)
        if "normal" in layers and "occlusion" in layers:
            normal, occlusion = _tensor(layers["normal"]) * 2 - 1, _tensor(layers["occlusion"])
            geometry[:, :4] = resized(torch.cat([normal, occlusion[:, :1]], 1), geometry.shape[2:])
            geometry[:, 4] = 1
        arrays = {
            "features": self._teacher.backbone(colour.to(self._teacher.device)).half().cpu(),
            "colour": (colour * 255).round().byte(),
            "edit": F.avg_pool2d(target - colour, 2).half(),
            "geometry": geometry.half(),
        }
        return {key: array[0].permute(1, 2, 0).contiguous() for key, array in arrays.items()}

    def batch(self, rng: Generator) -> dict[str, Tensor]:
        """Random crops, [B, C, H, W]."""
        crops, side = [], _CROP // PATCH
        for name in rng.choice(self.names, _BATCH):
            with safetensors.safe_open(self.path(name), "pt") as file:
                patches = file.get_slice("features").get_shape()[:2]
                y, x = (int(rng.integers(count - side + 1)) for count in patches)
                crops.append(
                    {
                        key: file.get_slice(key)[y * n : (y + side) * n, x * n : (x + side) * n]
                        for key, n in _PER_PATCH.items()
                    }
                )
        stacks = {key: torch.stack([crop[key] for crop in crops]) for key in _PER_PATCH}
        return {
            k: v.to(self._teacher.device).permute(0, 3, 1, 2).float() for k, v in stacks.items()
        }


def _robust(error: Tensor, knee: float) -> Tensor:
    return (error.square() + knee**2).sqrt().mean() - knee


class _Learner(nn.Module):
    """The head, with what only its training needs."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.head = head = teacher.head
        # A mirrored picture's features are not its features mirrored: they tell left from right.
        # So mirrored crops have a projection of their own, which saves a second backbone pass.
        self.mirrored_hint = Convolution(teacher.backbone.width, len(head.hint.bias), 1, gain=0.5)
        self.probe = Convolution(len(head.up[1].bias), 4, 1, gain=0.0)

    def forward(self, rng: Generator, crops: dict[str, Tensor]) -> Tensor:
        features = crops.pop("features")
        kept = torch.from_numpy(rng.random(features.shape[:2]) > 0.15).to(features.device)
        plain, mirrored = (features * kept[..., None, None] / 0.85).chunk(2)
        hint = torch.cat([self.head.hint(plain), self.mirrored_hint(mirrored).flip(3)])
        for array in crops.values():
            array[len(plain) :] = array[len(plain) :].flip(3)
        colour, geometry = crops["colour"] / 255, crops["geometry"]
        geometry[len(plain) :, 0] *= -1
        coefficients, _, level, *_ = self.head(colour, hint)
        error = edit_of(coefficients, F.avg_pool2d(colour, 2).contiguous()) - crops["edit"]
        # A wide knee draws the mean of uncertain shadows. Their median is often none.
        loss = 1.5 * _robust(error, 0.1)
        for factor in (2, 4):
            error = F.avg_pool2d(error, factor)
            loss = loss + sum(0.6 * _robust(error.diff(dim=axis), 0.04) for axis in (2, 3))
        miss = (self.probe(level) - geometry[:, :4]) * geometry[:, 4:]
        return loss + 0.02 * _robust(miss[:, :3], 0.1) + 0.04 * _robust(miss[:, 3:], 0.1)


def train(
    teacher: Teacher, cache: FeatureCache, lesson: Lesson, state: Path, progress: Progress
) -> None:
    """Train the head in place. A run that `state` holds is continued."""
    learner, team = _Learner(teacher).to(teacher.device), Team(device=teacher.device)
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in learner.parameters():
        (matrices if parameter.ndim == 2 and len(parameter) > 9 else others).append(parameter)
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0)
    optimisers = [Muon(matrices, bf16=has_bf16(teacher.device)), adam]
    values = dict(teacher.head.named_parameters())
    means = {name: value.detach().clone() for name, value in values.items()}
    stored = learner.state_dict(keep_vars=True) | {f"average.{k}": v for k, v in means.items()}
    first = 0
    if state.exists():
        checkpoint.check_recipe(state, lesson)
        first = checkpoint.restore(state, stored, optimisers)
    for step in range(first, lesson.steps):
        rng = np.random.default_rng([lesson.seed, step])
        for optimiser in optimisers:
            factor = min(1, (step + 1) / 50, (1 - step / lesson.steps) / 0.7)
            optimiser.param_groups[0]["lr"] = _RATE * factor
        descend(step, learner(rng, cache.batch(rng)), learner, optimisers, team)
        follow(step, means, values, _EMA)
        if (step + 1) % _SAVE_EVERY == 0:
            checkpoint.save(state, lesson, step + 1, stored, optimisers)
        progress(step + 1, lesson.steps)
    teacher.head.load_state_dict(means)


@torch.no_grad()
def _taught(teacher: Teacher, layers: Layers, cached: Path | None, gain: float) -> Array:
    frame = _tensor(layers["input"]).to(teacher.device)
    if cached and cached.exists():
        arrays = safetensors.torch.load_file(cached, str(teacher.device))
        colour, features = (
            arrays[k].permute(2, 0, 1)[None].float() for k in ("colour", "features")
        )
        coefficients = teacher.coefficients(colour / 255, features)
    else:
        colour = resized(frame, working_size(*frame.shape[2:]))
        coefficients = teacher.coefficients(colour, teacher.backbone(colour))
    picture = (frame + gain * edit_of(coefficients, frame))[0].permute(1, 2, 0).cpu().numpy() * 255
    if {"normal", "target"} <= layers.keys():  # the sky and the HUD are known exactly
        length = np.linalg.norm(layers["normal"] / np.float32(127.5) - 1, axis=-1, keepdims=True)
        known = np.maximum(1 - 2 * length, layers.get("hud", 0) / np.float32(127)).clip(0, 1)
        picture += known * (layers["target"] - picture)
    return np.round(picture.clip(0, 255)).astype(np.uint8)


def _photographs(pairs: PairSet, count: int) -> Iterator[tuple[str, Layers]]:
    album = list(pairs.pictures(TRAIN, "photos").values())
    for index in range(count if album else 0):
        crop = photographs.crop(np.random.default_rng(index), album[index % len(album)], 5 * UNIT)
        yield f"photo-{index:05d}", {"input": crop}


def _copy(source: Path, taught: PairSet, split: str, layer: str) -> None:
    if not (path := taught.place(split, layer) / source.name).exists():
        with atomic_write(path) as partial:
            shutil.copyfile(source, partial)


def write_taught(
    teacher: Teacher, cache: FeatureCache, taught: PairSet, gain: float, progress: Progress
) -> None:
    """Every training input, and crops of the photographs, with `gain` times the teacher's edit.

    Held-out pairs keep their own targets.
    """
    pairs, names = cache.pairs, cache.pairs.names(TRAIN)
    for done, name in enumerate(names, 1):
        if not (taught.place(TRAIN, "target") / f"{name}.png").exists():
            target = _taught(teacher, read_pair(pairs, TRAIN, name), cache.path(name), gain)
            taught.write(TRAIN, name, {"target": target})
        for layer in _KEPT:
            if source := pairs.path(TRAIN, layer, name):
                _copy(source, taught, TRAIN, layer)
        progress(done, len(names))
    for name, layers in _photographs(pairs, len(names) // _PHOTO_SHARE):
        if not taught.has(TRAIN, name):
            taught.write(TRAIN, name, layers | {"target": _taught(teacher, layers, None, gain)})
    for layer in ("target", "traced", "wide", "photos", *_KEPT):
        for name in pairs.names(HELD_OUT, layer):
            if source := pairs.path(HELD_OUT, layer, name):
                _copy(source, taught, HELD_OUT, layer)


def teach(
    pairs: PairSet,
    folder: Path,
    source: Path | Lesson,
    *,
    gain: float,
    device: torch.device,
    progress: Callable[[str], AbstractContextManager[Progress]],
) -> None:
    """Fill `folder` with a taught set, by a stored teacher or by one that is trained first.

    A folder that was begun with the same arguments is continued.
    """
    given = checksum(source) if isinstance(source, Path) and source.is_file() else None
    trained, state = folder / "teacher.safetensors", folder / "teacher.checkpoint"
    if isinstance(source, Path) or trained.exists():
        teacher = Teacher.load(source if isinstance(source, Path) else trained)
    else:
        torch.manual_seed(source.seed)
        teacher = Teacher(source.backbone, "\n".join(pairs.credits))
    settings = pairs.settings | {"gain": gain}
    settings["teacher"] = asdict(source) if isinstance(source, Lesson) else given
    taught = PairSet(folder, settings, pairs.sources)
    cache = FeatureCache(pairs, folder / "features", teacher.to(device))
    if folder.is_dir() and any(folder.iterdir()) and PairSet.open(folder) != taught:
        raise RelumeError(
            f"{folder} holds other pairs, or was begun with other options. Repeat those, or choose "
            "another folder."
        )
    taught.save()
    with atomic_write(folder / "credits.txt") as partial:
        owed = dict.fromkeys([*pairs.credits, *teacher.credits.splitlines()])
        partial.write_text("".join(f"{line}\n" for line in owed), "utf-8")
    if isinstance(source, Lesson) and not trained.exists():
        with progress("Features") as report:
            cache.fill(report)
        with progress("Steps") as report:
            train(teacher, cache, source, state, report)
        teacher.save(trained)
        teacher = Teacher.load(trained).to(device)  # rounded, as a continued run would have it
    state.unlink(missing_ok=True)
    with progress("Pictures") as report:
        write_taught(teacher, cache, taught, gain, report)
    shutil.rmtree(cache.folder, ignore_errors=True)
