"""Scoring a model beside two baselines: doing nothing, and the best simple filter."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError, install_command, is_installed
from relume.pipeline.renderer import Renderer
from relume.training.dataset import read_pair, unmatched
from relume.training.evaluation import behaviour, measures
from relume.training.evaluation.baseline import best_filter
from relume.training.pairs import HELD_OUT, PairSet, files_in, read_picture

METHODS = ("input", "filter", "model")
_CLIPS = 8  # pictures on which time and the sliders are tried
_PATCHES = 3000  # on each side of the kernel distance
_SMALLEST = 32


@dataclass(frozen=True)
class Score:
    key: str
    label: str
    values: dict[str, float]  # by method, where the measure means something for it


@dataclass(frozen=True)
class Case:
    """A picture under each method, and the pair's other layers."""

    name: str
    pictures: dict[str, Array]

    def __getitem__(self, key: str) -> Array:
        return self.pictures[key]


def _unit(picture: Array) -> Array:
    return picture / np.float32(255)


def _score(
    key: str,
    label: str,
    cases: list[Case],
    measure: Callable[[Case, Array], float],
    methods: Iterable[str] = METHODS,
) -> Iterator[Score]:
    """Nothing if there are no cases."""
    if cases:
        means = {m: float(np.mean([measure(case, case[m]) for case in cases])) for m in methods}
        yield Score(key, label, means)


def _available(module: str, measure: str) -> bool:
    if not (found := is_installed(module)):
        cure = install_command("train")
        logging.getLogger("relume").warning("%s is left out: %s.", measure, cure)
    return found


class Evaluation:
    def __init__(self, renderer: Renderer, pairs: PairSet, frames: Path | None) -> None:
        """`frames` is a folder of real frames, which have no targets."""
        self._renderer, self._set = renderer, pairs
        if fault := next(unmatched(pairs), None):
            raise RelumeError(f"{fault} Mend or remove that file.")
        if not (names := [n for n in pairs.names(HELD_OUT) if pairs.path(HELD_OUT, "target", n)]):
            raise RelumeError(
                f"{pairs.folder} has no held-out pairs. Give it at least two inputs with targets, "
                "or score the model on a set from `relume pairs`."
            )
        real = {path.name: read_picture(path) for path in (files_in(frames) if frames else ())}
        if frames and not real:
            raise RelumeError(f"{frames} is no folder of pictures. Give one as --frames.")
        layers = ("input", "target", "traced", "hud")
        stored = {name: read_pair(pairs, HELD_OUT, name, layers) for name in names}
        for name, picture in [*real.items(), *((n, p["input"]) for n, p in stored.items())]:
            if min(picture.shape[:2]) < _SMALLEST:
                raise RelumeError(f"{name} has a side under {_SMALLEST} pixels. Leave it out.")
        self._filter = best_filter(
            [(_unit(p["input"]), _unit(p["target"])) for p in stored.values()]
        )
        self.pairs = [self._case(name, pair) for name, pair in stored.items()]
        self.frames = [self._case(name, {"input": frame}) for name, frame in real.items()]

    def _case(self, name: str, layers: dict[str, Array]) -> Case:
        pictures = {key: _unit(picture) for key, picture in layers.items()}
        pictures["filter"] = self._filter(pictures["input"])
        pictures["model"] = self._renderer.render(pictures["input"], reset=True)
        return Case(name, pictures)

    def on_pairs(self) -> Iterator[Score]:
        def light(case: Case, picture: Array) -> float:
            return measures.true_light(case["input"], picture, case["traced"])

        def hud(case: Case, picture: Array) -> float:
            return measures.psnr(picture[case["hud"] > 0.5], case["input"][case["hud"] > 0.5])

        label = "PSNR against the target, dB"
        yield from _score("psnr", label, self.pairs, lambda c, p: measures.psnr(p, c["target"]))
        if _available("flip_evaluator", "FLIP"):
            label = "FLIP error against the target"
            yield from _score("flip", label, self.pairs, lambda c, p: measures.flip(p, c["target"]))
        traced = [case for case in self.pairs if "traced" in case.pictures]
        yield from _score("true_light", "True light", traced, light)
        covered = [c for c in self.pairs if "hud" in c.pictures and (c["hud"] > 0.5).any()]
        yield from _score("hud", "HUD pixels from the input, dB", covered, hud)

    def on_frames(self) -> Iterator[Score]:
        for key, label, measure, methods in (
            ("distance", "distance from the input, dB", measures.psnr, METHODS),
            ("beyond_filter", "beyond a filter", measures.beyond_filter, METHODS[2:]),
            ("grid", "grid", measures.grid, METHODS[1:]),
        ):
            if self.frames:
                values = {m: [measure(c["input"], c[m]) for c in self.frames] for m in methods}
                means = {method: float(np.mean(each)) for method, each in values.items()}
                yield Score(key, f"Real frames: {label}", means)

    def against_photographs(self, judge: str) -> Iterator[Score]:
        photos = self._set.pictures(HELD_OUT, "photos") if self.frames else {}
        if not photos or not _available("transformers", "The distance to photographs"):
            return
        import torch

        from relume.training.features import PatchFeatures

        network = PatchFeatures(judge)

        def features(pictures: Iterable[Array]) -> Array:
            found = np.concatenate([network(torch.from_numpy(p)[None]).numpy() for p in pictures])
            return np.random.default_rng(0).permutation(found)[:_PATCHES]

        real = features(map(_unit, photos.values()))
        made = {method: features(case[method] for case in self.frames) for method in METHODS}
        distances = {method: measures.kernel_distance(made[method], real) for method in METHODS}
        yield Score("photo_distance", "Real frames: distance to photographs", distances)

    def across_sizes(self) -> Iterator[Score]:
        def edit(frame: Array) -> Array:
            return self._renderer.render(frame, reset=True) - frame

        wide = map(_unit, self._set.pictures(HELD_OUT, "wide").values())
        if values := [measures.same_look(edit(measures.halved(f)), edit(f)) for f in wide]:
            yield Score("sizes", "Same look at half size", {"model": float(np.mean(values))})

    def in_use(self) -> Iterator[Score]:
        renderer, step = self._renderer, -(-len(self.pairs) // _CLIPS)
        frames = [case["input"] for case in self.pairs[::step]]
        for key, label, pace in (("still", "a still clip", 0), ("pan", "a slow pan", 1)):
            levels = np.mean([behaviour.flicker(renderer, frame, pace) for frame in frames])
            yield Score(f"flicker_{key}", f"Flicker in {label}, levels", {"model": float(levels)})
        cuts = [behaviour.after_cut(renderer, *two) for two in itertools.pairwise(frames)]
        if cuts:
            yield Score("cut", "Worst cut from a fresh start, dB", {"model": min(cuts)})
        sweeps = {name: behaviour.slider(renderer, frames, name) for name in ("tone", "structure")}
        yield Score("zero", "Both sliders at 0, dB from the input", {"model": sweeps["tone"][0]})
        for name, distances in sweeps.items():
            least = float(-np.diff(distances).max())
            yield Score(name, f"Least growth per quarter of {name}, dB", {"model": least})

    def scores(self, judge: str) -> list[Score]:
        """`judge` names the ResNet whose features are compared with photographs'."""
        frames = *self.on_frames(), *self.against_photographs(judge)
        return [*self.on_pairs(), *frames, *self.across_sizes(), *self.in_use()]
