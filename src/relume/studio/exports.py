"""The queue of exports. Each is one call of `render_file`, as `relume render` makes it."""

import logging
import os
import re
import secrets
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from relume.errors import RelumeError
from relume.jobs.api import render_file
from relume.logs import MessageHandler, Messages
from relume.pipeline.controls import Controls
from relume.studio.library import Item, Target
from relume.studio.preview import EngineOptions, Models

State = Literal["queued", "running", "cancelling", "cancelled", "failed", "done"]
MOST_EXPORTS = 1000
_log = logging.getLogger(__name__)


def _flags(controls: Controls) -> list[str]:
    defaults, words = vars(Controls()), []
    for name, value in vars(controls).items():
        flag = name.replace("_", "-")
        if value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            values = value if isinstance(value, tuple) else [value]
            words += [f"--{flag}", *(str(one).removesuffix(".0") for one in values)]
    return words


def _as_path(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    # Double quotes are all that cmd and PowerShell share, and no file there has one in its name.
    return word if re.fullmatch(r"[\w./:\\-]+", word) else '"{}"'.format(word.replace('"', "_"))


@dataclass(frozen=True)
class ExportTask:
    """What an export is to do, and the `relume render` command that does the same."""

    item: Item
    model: str
    controls: Controls
    target: Target

    @property
    def output_name(self) -> str:
        return f"{self.item.stem}.relume{self.target.suffix}"

    def command(self, engine: EngineOptions) -> str:
        """To be run in the folder that holds the user's file, and the mask if there is one."""
        item = self.item
        words = ["relume", "render", _as_path(item.name)]
        own = next(iter(item.source.targets.values()))
        if self.target != own or item.name != item.stem + own.suffix:  # or it is named so anyway
            words += ["-o", _as_path(self.output_name)]
        options = {
            "model": None if self.model == "default" else _as_path(self.model),
            "mask": _as_path(item.mask_name) if item.mask.path else None,
            "codec": self.target.codec,
            **{name: value for name, value in engine.items() if value != "auto"},
        }
        for name, value in options.items():
            words += [] if value is None else [f"--{name}", str(value)]
        return " ".join(map(_quoted, words + _flags(self.controls)))


class _Cancelled(Exception):
    pass


@dataclass(eq=False)
class Export:
    id: str
    task: ExportTask
    folder: Path
    mask: Path | None = None
    state: State = "queued"
    done: int = 0
    total: int | None = None
    seconds_left: float | None = None
    error: str | None = None
    notes: Messages = field(default_factory=dict)

    @property
    def output(self) -> Path:
        return self.folder / f"output{self.task.target.suffix}"

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running", "cancelling")

    def _reword(self, message: str) -> str:
        return self.task.item.reword(message).replace(str(self.output), self.task.output_name)

    def describe(self) -> dict[str, object]:
        return {
            "id": self.id,
            "name": self.task.output_name,
            "state": self.state,
            "done": self.done,
            "total": self.total,
            "secondsLeft": self.seconds_left,
            "error": self.error and self._reword(self.error),
            "notes": [self._reword(note) for note in list(self.notes)],
        }


class Exports:
    def __init__(self, folder: Path, models: Models, messages: MessageHandler) -> None:
        self._folder, self._models, self._messages = folder, models, messages
        self._worker = ThreadPoolExecutor(1, "export")
        self._changing = threading.Lock()  # an export's state
        self.all: dict[str, Export] = {}

    def __getitem__(self, id: str) -> Export:
        if export := self.all.get(id):
            return export
        raise RelumeError("That export is no longer in the studio. Export the file again.")

    def add(self, task: ExportTask) -> Export:
        if len(self.all) >= MOST_EXPORTS:
            raise RelumeError(f"The list holds {MOST_EXPORTS} exports, its limit. Remove some.")
        id, mask = secrets.token_hex(8), task.item.mask
        export = Export(id, task, self._folder / id)
        export.folder.mkdir()
        with mask.lock:  # a copy, so that painting can go on
            if mask.path:
                export.mask = shutil.copyfile(mask.path, export.folder / "mask.png")
        self.all[id] = export
        self._worker.submit(self._run, export)
        return export

    def needs(self, item: Item) -> bool:
        return any(one.is_active and one.task.item is item for one in list(self.all.values()))

    def cancel(self, export: Export) -> None:
        """A running export stops after the frame that it is on."""
        with self._changing:
            if export.is_active:
                export.state = "cancelled" if export.state == "queued" else "cancelling"

    def remove(self, export: Export) -> None:
        if export.is_active:
            raise RelumeError("That export is still under way. Cancel it first.")
        self.all.pop(export.id, None)
        shutil.rmtree(export.folder, ignore_errors=True)

    def close(self) -> None:
        for export in list(self.all.values()):
            self.cancel(export)
        self._worker.shutdown()

    def _run(self, export: Export) -> None:
        with self._changing:
            if export.state != "queued":
                return
            export.state = "running"
        try:
            # A job starts threads of its own.
            with self._messages.collect(any_thread=True) as export.notes:
                self._render(export)
        except _Cancelled:
            pass
        except RelumeError as error:
            export.error = str(error)
        except Exception as error:  # the page must hear of it, and the queue go on
            _log.exception("An export failed: %r", error)
            export.error = f"Relume met a fault of its own: {error!r:.300}"
        with self._changing:
            ending: State = "failed" if export.error else "done"
            ending = ending if export.state == "running" else "cancelled"
            if ending != "done":
                shutil.rmtree(export.folder, ignore_errors=True)
            export.state = ending

    def _render(self, export: Export) -> None:
        first: tuple[float, int] | None = None

        def progress(done: int, total: int | None) -> None:
            nonlocal first
            if export.state == "cancelling":
                raise _Cancelled
            export.done, export.total, now = done, total, time.monotonic()
            if first is None:  # the pace is taken from the first frame on, without the start-up
                first = (now, done) if done else None
            elif total and done > first[1]:
                export.seconds_left = (now - first[0]) * (total - done) / (done - first[1])

        task = export.task
        render_file(
            task.item.path,
            export.output,
            controls=task.controls,
            model=self._models[task.model],
            mask=export.mask,
            codec=task.target.codec,
            progress=progress,
            **self._models.options,
        )
