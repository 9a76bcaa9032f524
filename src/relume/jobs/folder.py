"""The plan for a folder of unrelated pictures."""

import logging
import os
from pathlib import Path

from relume.errors import RelumeError
from relume.jobs.plan import Plan, Task
from relume.jobs.settings import Settings
from relume.media import formats, images

_log = logging.getLogger("relume")


def _is_picture(path: Path) -> bool:
    """A file that is named as one, or cannot be read, counts: it is to fail, not to vanish."""
    if path.is_dir():
        return False
    try:
        return path.suffix.lower() in formats.BY_SUFFIX or images.identify(path) is not None
    except RelumeError:
        return path.is_file()


def plan_folder(source: Path, output: Path | None, settings: Settings) -> Plan:
    """Each picture keeps its name and its format."""
    settings.check_unnumbered(source)
    output = output or Path(f"{os.path.abspath(source)}{settings.tag}")  # noqa: PTH100  (keeps links)
    if os.path.lexists(output) and not os.path.isdir(output):  # noqa: PTH112
        raise RelumeError(f"The input is a folder, but {output} is a file. Name a folder.")
    try:
        # macOS leaves a file of attributes, ._NAME, beside each picture on a foreign disk.
        entries = sorted(p for p in source.iterdir() if not p.name.startswith(("._", ".relume-")))
        kinds = {path: _is_picture(path) for path in entries}
    except OSError as error:
        raise RelumeError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    tasks = [Task(path, output / path.name) for path in entries if kinds[path]]
    if not tasks:
        raise RelumeError(
            f"The folder {source} has no pictures. Give a video or an inner folder by itself."
        )
    if others := [path.name for path in entries if not kinds[path] and path != output]:
        more = f" and {len(others) - 10} more" * (len(others) > 10)
        _log.warning("Left out, since they are no pictures: %s%s.", ", ".join(others[:10]), more)
    return Plan(tasks, settings, output)
