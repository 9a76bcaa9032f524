"""What must stay the same for a job to be continued."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.files import open_input
from relume.jobs.segments.job import Job
from relume.jobs.settings import Upscaling
from relume.jobs.setup import Setup
from relume.pipeline.controls import Controls

_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16
# What a stored identity means by leaving a control out. It must not follow later defaults.
_UNSTATED = Controls(scale=1, edit_filter="bilinear")


def digest(parts: Iterable[object]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else json.dumps(part).encode())
    return total.hexdigest()[:32]


def _sample(path: Path) -> str:
    """A digest of a file's size, and of all its bytes up to 1 MB or as many from all over it."""
    try:
        with open_input(path) as file:
            size = file.seek(0, os.SEEK_END)
            parts: list[object] = [size]
            for index in range(_SAMPLES):
                file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
                parts.append(file.read(_SAMPLE_BYTES))
    except (OSError, RelumeError):
        return "unreadable"
    return digest(parts)


def _content(path: Path) -> str:
    with open_input(path) as file:
        return digest(file)


def _status(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp(job: Job, more: str) -> str:
    """While this stays the same, so do the frames. If it changes, they have to be compared."""
    return digest([more, *map(_status, job.inputs)])


def of(job: Job, setup: Setup, own: dict[str, object]) -> dict[str, Any]:
    """By the names that a user knows. It holds no paths, so a job may be moved."""
    settings, model = job.settings, setup.model
    usual = vars(_UNSTATED if model else Controls())
    guides = {
        name: _content(source) if isinstance(source, Path) else "numbered"
        for name, source in settings.sources.items()
    }
    viewing = asdict(settings.viewing)
    if viewing["ocio"] and os.path.isfile(viewing["ocio"]):  # noqa: PTH113
        viewing["ocio"] = _content(Path(viewing["ocio"]))
    known = {
        "input": digest([_sample(job.inputs[0]), *(path.name for path in job.outputs)]),
        "model": model and digest([model.digest(), sorted(model.controls)]),
        "precision": model and (setup.precision or model.precision),
        "backend": setup.backend,
        "device": str(setup.device).partition(":")[0],
        # Leaving out the defaults lets a later Relume, with more controls, continue the job.
        **{name: value for name, value in vars(settings.controls).items() if value != usual[name]},
        "seed": setup.seed + settings.controls.seed,
        **viewing,
        **{name: getattr(settings, name) for name in ("motion", "layer", "compare", "quality")},
    }
    if setup.upscaler and settings.upscaling:
        usual = vars(Upscaling(factor=0))
        known |= {
            name: value for name, value in vars(settings.upscaling).items() if value != usual[name]
        }
        known["upscaler"] = digest([setup.upscaler.digest()])
    return json.loads(json.dumps(known | guides | own, default=str))


def continued(controls: Controls, stored: dict[str, Any]) -> Controls:
    """A job from before the guided filter and the automatic scale is finished without them."""
    if "edit_filter" in stored or not stored["model"]:
        return controls
    if "scale" not in stored and controls.scale == "auto":
        controls = replace(controls, scale=_UNSTATED.scale)
    return replace(controls, edit_filter=_UNSTATED.edit_filter)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def describe(name: str) -> str:
        unstated = getattr(_UNSTATED, name) if name in ("scale", "edit_filter") else "the default"
        values = [unstated if (v := each.get(name)) is None else v for each in (before, now)]
        is_digest = any(isinstance(value, str) and len(value) == 32 for value in values)
        return f"the {name}" if is_digest else "{} (from {} to {})".format(name, *values)

    return [describe(name) for name in before | now if before.get(name) != now.get(name)]
