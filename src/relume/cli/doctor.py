"""`relume doctor`"""

import json
from dataclasses import asdict

from relume.cli import options
from relume.cli.text import printable


def doctor(*, as_json: options.Json = False) -> None:
    """List engines, devices and codecs, try each engine, and say what would be faster."""
    from relume.jobs.doctor import FRAME, examine

    found = examine()
    if as_json:
        print(json.dumps(asdict(found)))
        return
    automatic = [t for t in found.engines if t.works and (t.backend, t.device) != ("torch", "cpu")]
    engines = [
        f"{t.backend} on {t.device}: "
        + (t.problem or f"works ({1000 * (t.seconds or 0):.1f} ms at {FRAME})")
        + "; auto picks this" * (t in automatic[:1])
        for t in found.engines
    ]
    used, *others = found.instruction_sets
    encoders = [name if ok else f"{name} (missing)" for name, ok in found.video_encoders.items()]
    sections = {
        "Versions": [", ".join(f"{name} {v}" for name, v in found.versions.items() if v)],
        "Devices": [f"{name}: {what}" for name, what in found.devices.items()],
        "Instruction sets": [", ".join([f"{used} (in use)", *others])],
        "Engines": engines,
        "Picture formats": [", ".join(found.picture_formats)],
        "Video codecs": [", ".join(encoders)],
        "Advice": found.advice or ["The fastest engine for this machine is installed."],
    }
    for title, lines in sections.items():
        print(title, *(f"  {printable(line)}" for line in lines), sep="\n")
