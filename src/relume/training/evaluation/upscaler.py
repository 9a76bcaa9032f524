"""Scoring an upscaler beside two baselines, one clip at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.errors import RelumeError
from relume.pipeline.upscaler import Upscaler
from relume.training.data.clips import GAME, KINDS, SMALLEST, STILL, VIDEO, Clip, ClipSet, to_float
from relume.training.data.dataset import HELD_OUT, files_in, read_image
from relume.training.evaluation import baselines, metrics, report
from relume.training.evaluation.metrics import psnr
from relume.training.evaluation.report import Case, Score

FACTOR = 2
_BASELINES = {"lanczos": "Lanczos", "accumulation": "Accumulation"}
_COLUMNS = ("input", *_BASELINES, "model", "target")
_REAL = "frames"  # beside the kinds of clip
_SHOWN = 160  # pixels of a target on the contact sheet, which draws each twice as large
_ROWS = {  # label, and what is wanted of the model
    "psnr": ("Games: PSNR, dB", "Lanczos + 3, accumulation + 1"),
    "psnr_hdr": ("Games in HDR alone: PSNR, dB", ""),
    "flicker": ("Games: flicker, levels", "under Lanczos"),
    "trails": ("Behind moving objects: ghost share", "under Lanczos + 0.05"),
    "psnr_trails": ("Behind moving objects: PSNR, dB", "over Lanczos"),
    "psnr_video": ("Finished video: PSNR, dB", "Lanczos + 0.3"),
    "psnr_stills": ("Stills: PSNR, dB", "Lanczos + 0.3"),
    "psnr_photos": ("Stills of photographs alone: PSNR, dB", ""),
    "psnr_frames": ("Real frames, halved: PSNR, dB", ""),
}


def upscaled(upscaler: Upscaler, clip: Clip) -> Array:
    """As a user would get it: with true guides for a game, and with optical flow for video."""
    return np.array(
        [
            upscaler.upscale(
                frame,
                motion="estimate" if clip.kind == VIDEO else _guide(clip.motion, n),
                depth=_guide(clip.depth, n),
                jitter=tuple(clip.jitter[n].tolist()),
                hdr=clip.hdr,
                reset=n == 0,
            )
            for n, frame in enumerate(to_float(clip.colour))
        ]
    )


def _guide(layer: Array | None, frame: int) -> Array | None:
    return None if layer is None else to_float(layer[frame])


def _halved(path: Path) -> Clip:
    """A real frame as a still's target."""
    image = read_image(path)
    height, width = (side // FACTOR for side in image.shape[:2])
    if min(height, width) < SMALLEST:
        raise RelumeError(f"{path} has a side under {FACTOR * SMALLEST} pixels. Leave it out.")
    target = image[: FACTOR * height, : FACTOR * width]
    small = np.asarray(Image.fromarray(target).resize((width, height), Image.Resampling.BICUBIC))
    return Clip(STILL, small[None], target[None], np.zeros((1, 2), np.float32))


def _enlarged_middle(image: Array) -> Array:
    top, left = (max(0, (side - _SHOWN) // 2) for side in image.shape[:2])
    middle = image[top : top + _SHOWN, left : left + _SHOWN]
    return middle.clip(0, 1).repeat(2, 0).repeat(2, 1)


class ClipEvaluation:
    def __init__(self, clips: ClipSet, frames: Path | None = None) -> None:
        """Reads and checks everything. `frames` is a folder of real frames."""
        self._clips = clips.load(HELD_OUT)
        for name, clip in self._clips.items():
            if clip.factor != FACTOR:
                raise RelumeError(
                    f"{clips.path(HELD_OUT, name)} is for a factor of {clip.factor:g}, but the "
                    f"scores are for {FACTOR}. Move it to the set's training clips."
                )
        self._real = {path.name: _halved(path) for path in (files_in(frames) if frames else ())}
        if frames and not self._real:
            raise RelumeError(f"{frames} is no folder of pictures. Give one as --frames.")
        self.counts = {kind: sum(c.kind == kind for c in self._clips.values()) for kind in KINDS}
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._behind: dict[str, list[Array]] = defaultdict(list)  # the pixels of all trails
        self._cases: dict[str, list[Case]] = defaultdict(list)

    def _note(self, key: str, outputs: dict[str, Array], measure: Callable[[Array], float]) -> None:
        for method, output in outputs.items():
            self._values[key][method].append(measure(output))

    def _score(self, upscaler: Upscaler, group: str, name: str, clip: Clip) -> None:
        def shown(images: Array) -> Array:
            images = to_float(images)
            return metrics.displayed(images, to_float(clip.target)) if clip.hdr else images

        colour, target, jitter = shown(clip.colour), shown(clip.target), clip.jitter
        size = target.shape[1], target.shape[2]
        fresh = np.array([baselines.lanczos(*f, size) for f in zip(colour, jitter, strict=True)])
        outputs = {"lanczos": fresh}
        if group == GAME:
            assert clip.motion is not None and clip.depth is not None
            motion, depth = to_float(clip.motion), to_float(clip.depth)
            outputs["accumulation"] = baselines.accumulate(colour, fresh, motion, depth, jitter)
        outputs["model"] = shown(upscaled(upscaler, clip))

        keys = {
            GAME: ["psnr", "psnr_hdr"] if clip.hdr else ["psnr"],
            VIDEO: ["psnr_video"],
            STILL: ["psnr_stills", "psnr_photos"] if "-photo-" in name else ["psnr_stills"],
            _REAL: ["psnr_frames"],
        }
        for key in keys[group]:
            self._note(key, outputs, lambda output: metrics.mean_psnr(output, target))
        if group == GAME:
            self._note("flicker", outputs, lambda o: metrics.flicker(o, target, motion, jitter))
        images, frame = outputs | {"target": target}, len(target) * 2 // 3
        if group == GAME and clip.ghost is not None:
            for key, image in (images | {"ghost": shown(clip.ghost)}).items():
                self._behind[key].append(image[clip.trails])
        one = {key: image[frame] for key, image in images.items()}
        one["input"] = baselines.enlarged(colour[frame], jitter[frame], size)
        self._cases[group].append(Case(name, {k: _enlarged_middle(p) for k, p in one.items()}))

    def _trails(self) -> Iterator[tuple[str, dict[str, float]]]:
        behind = {key: np.concatenate(pixels) for key, pixels in self._behind.items()}
        if behind and len(behind["target"]):
            target, ghost = behind.pop("target"), behind.pop("ghost")
            yield "trails", {m: metrics.ghost_share(p, target, ghost) for m, p in behind.items()}
            yield "psnr_trails", {m: psnr(pixels, target) for m, pixels in behind.items()}

    def scores(
        self, upscaler: Upscaler, progress: Callable[[int, int], None] = lambda *_: None
    ) -> list[Score]:
        """A row is left out when the set lacks what it needs."""
        for gathered in (self._values, self._behind, self._cases):
            gathered.clear()
        work = [(clip.kind, name, clip) for name, clip in self._clips.items()]
        work += [(_REAL, name, clip) for name, clip in self._real.items()]
        for done, each in enumerate(work, 1):
            self._score(upscaler, *each)
            progress(done, len(work))
        found = {
            key: {method: float(np.mean(values)) for method, values in by_method.items()}
            for key, by_method in self._values.items()
        } | dict(self._trails())
        return [Score(key, label, found[key]) for key, (label, _) in _ROWS.items() if key in found]

    def contact_sheet(self) -> Image.Image:
        """Of the last `scores`."""
        return report.contact_sheet(*(self._cases[g] for g in (*KINDS, _REAL)), columns=_COLUMNS)


def table(scores: list[Score], model: str) -> str:
    wanted = {key: figure for key, (_, figure) in _ROWS.items()}
    return report.table(scores, model, baselines=_BASELINES, wanted=wanted)
