"""`relume eval`"""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from relume.cli import console, options
from relume.files import atomic_write, check_output
from relume.frame.renderer import Renderer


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
    """Score a model on held-out pairs, beside doing nothing and the best simple filter.

    Args:
        pairs: A folder made by `relume pairs`, or your own with input/ and target/.
        model: A shipped model's name, or a file.
        frames: A folder of real frames, for the measures that need no target.
        output: A folder for the table, scores.md, and a contact sheet, sheet.png.
        judge: The ResNet that compares those frames with photographs: a Hub name or a folder.
        overwrite: Replace the table and the sheet.
    """
    from relume.training.evaluation import report
    from relume.training.evaluation.scores import Evaluation
    from relume.training.pairs import PairSet

    written = [output / name for name in ("scores.md", "sheet.png")] if output else []
    for path in written:
        check_output(path, overwrite=overwrite)
    pair_set, renderer = PairSet.open(pairs), Renderer(model, threads=threads)
    evaluation = Evaluation(renderer, pair_set, frames)
    scores, count = evaluation.scores(judge), len(evaluation.pairs)
    table = f"On {count} held-out pairs:\n\n{report.table(scores, renderer.model_name)}\n"
    if as_json:
        values = {score.key: score.values for score in scores}
        print(json.dumps({"model": renderer.model_name, "pairs": count} | values))
    else:
        print(table, end="")
    if written:
        with atomic_write(written[0]) as text, atomic_write(written[1]) as picture:
            text.write_text(table, encoding="utf-8")
            report.contact_sheet(evaluation.pairs, evaluation.frames).save(picture, "PNG")
        console.say(f"Wrote {written[0]} and {written[1]}.")
