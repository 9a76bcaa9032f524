"""`relume eval`"""

import json
from pathlib import Path

from relume.cli import options
from relume.frame.renderer import Renderer
from relume.training.pairs import PairSet


def eval(
    pairs: Path,
    /,
    *,
    model: str = "default",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on held-out pairs, beside two baselines.

    Args:
        pairs: A folder made by `relume pairs`.
        model: A shipped model's name, or a file.
    """
    from relume.training.evaluate import evaluate

    pair_set, renderer = PairSet.open(pairs), Renderer(model, threads=threads)
    scores = evaluate(renderer, pair_set)
    if as_json:
        rows = {"input": scores.input, "filter": scores.filter, "model": scores.model}
        print(json.dumps({"model": renderer.model_name, "pairs": scores.pairs, "psnr": rows}))
        return
    print(f"PSNR against the target on {scores.pairs} held-out pairs")
    print(f"{scores.input:6.2f} dB  the input")
    print(f"{scores.filter:6.2f} dB  the best tone curve plus unsharp mask")
    print(f"{scores.model:6.2f} dB  the model ({scores.model - scores.filter:+.2f} dB over that)")
