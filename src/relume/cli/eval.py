"""`relume eval`"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from cyclopts import Parameter

from relume.cli import console, options
from relume.files import atomic_write, check_outputs
from relume.pipeline.renderer import Renderer

if TYPE_CHECKING:
    from PIL import Image


class _Result(NamedTuple):
    table: str
    summary: dict[str, Any]
    sheet: Callable[[], "Image.Image"]


def _on_pairs(
    folder: Path, model: str, frames: Path | None, threads: int | None, judge: str
) -> _Result:
    from relume.training.data.pairs import PairSet
    from relume.training.evaluation import report
    from relume.training.evaluation.renderer import PairEvaluation

    pair_set, renderer = PairSet.open(folder), Renderer(model, threads=threads)
    evaluation = PairEvaluation(renderer, pair_set, frames)
    scores, count = evaluation.scores(judge), len(evaluation.pairs)
    return _Result(
        f"On {count} held-out pairs:\n\n{report.table(scores, renderer.model_name)}\n",
        {"model": renderer.model_name, "pairs": count} | {s.key: s.values for s in scores},
        lambda: report.contact_sheet(evaluation.pairs, evaluation.frames),
    )


def _on_clips(folder: Path, model: str, frames: Path | None, threads: int | None) -> _Result:
    from relume.pipeline.upscaler import Upscaler
    from relume.training.data.clips import ClipSet
    from relume.training.evaluation.upscaler import FACTOR, ClipEvaluation, table

    evaluation = ClipEvaluation(ClipSet.open(folder), frames)
    upscaler = Upscaler("upscaler" if model == "default" else model, factor=FACTOR, threads=threads)
    with console.progress("Clips") as progress:
        scores = evaluation.scores(upscaler, progress)
    counts = ", ".join(f"{count} {kind}" for kind, count in evaluation.counts.items())
    return _Result(
        f"On held-out clips at {FACTOR}x ({counts}):\n\n{table(scores, upscaler.model_name)}\n",
        {"model": upscaler.model_name, "clips": evaluation.counts}
        | {score.key: score.values for score in scores},
        evaluation.contact_sheet,
    )


def eval(
    pairs: Path,
    /,
    *,
    model: str = "default",
    frames: Annotated[Path | None, Parameter(show_default=False)] = None,
    output: Annotated[Path | None, Parameter(alias="-o", show_default=False)] = None,
    judge: str = "microsoft/resnet-50",
    overwrite: bool = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on held-out pairs, or an upscaler on held-out clips, beside simple baselines.

    Args:
        pairs: A folder made by `relume pairs`, or your own with input/ and target/.
        model: A shipped model's name, or a file. For clips, the default is the shipped upscaler.
        frames: A folder of real frames, for the measures that need no target.
        output: A folder for the table, scores.md, and a contact sheet, sheet.png.
        judge: The ResNet that compares those frames with photographs: a Hub name or a folder.
        overwrite: Replace the table and the sheet.
    """
    from relume.training.data.clips import holds_clips

    written = [output / name for name in ("scores.md", "sheet.png")] if output else []
    if written:
        check_outputs(written, [], overwrite=overwrite)
    if holds_clips(pairs):
        result = _on_clips(pairs, model, frames, threads)
    else:
        result = _on_pairs(pairs, model, frames, threads, judge)
    print(json.dumps(result.summary) + "\n" if as_json else result.table, end="")
    if written:
        with atomic_write(written[0]) as text, atomic_write(written[1]) as picture:
            text.write_text(result.table, encoding="utf-8")
            result.sheet().save(picture, "PNG")
        console.say(f"Wrote {written[0]} and {written[1]}.")
