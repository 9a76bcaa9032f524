"""A job of picture files, as data: what to read, what to write, and with which settings."""

from dataclasses import dataclass
from pathlib import Path

from relume.files import check_outputs
from relume.jobs.guides import path_for
from relume.jobs.settings import Settings
from relume.media.formats import Format
from relume.media.jitter import Jitter


@dataclass(frozen=True, slots=True)
class Task:
    source: Path
    target: Path
    format: Format | None = None  # of the target. None is the source's own.
    number: int | None = None  # in a sequence
    follows: bool = False  # whether history passes to it from the task before
    jitter: Jitter = (0.0, 0.0)
    shake: Jitter = (0.0, 0.0)  # the jitter before less its own, which adds to what seems to move


@dataclass(frozen=True)
class Plan:
    """Whatever depends on the whole job, such as a sequence's exposure, is settled in here."""

    tasks: list[Task]
    settings: Settings
    output: Path  # the file, folder or pattern

    @property
    def inputs(self) -> list[Path]:
        """Every file that the tasks read."""
        guides = self.settings.sources.values()
        beside = (path_for(source, task.number) for source in guides for task in self.tasks)
        return [*(task.source for task in self.tasks), *dict.fromkeys(beside)]

    def check_outputs(self, others: list[Path], *, overwrite: bool) -> None:
        """Before any work. No output may be an input, or one of the `others` that the job reads."""
        targets = [task.target for task in self.tasks]
        check_outputs(targets, [*self.inputs, *others], overwrite=overwrite)
