"""The queue of exports. Each is one call of `render_file`, as `relume render` makes it."""

import logging
import secrets
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from relume.errors import RelumeError
from relume.jobs.render import render_file
from relume.studio.library import Item
from relume.studio.models import Models
from relume.studio.notes import Notes
from relume.studio.order import Order

State = Literal["queued", "running", "cancelling", "cancelled", "failed", "done"]
MOST_EXPORTS = 1000
_log = logging.getLogger(__name__)


class _Cancelled(Exception):
    pass


@dataclass(eq=False)
class Export:
    id: str
    order: Order
    folder: Path
    mask: Path | None = None
    state: State = "queued"
    done: int = 0
    total: int | None = None
    seconds_left: float | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def output(self) -> Path:
        return self.folder / f"output{self.order.target.suffix}"

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running", "cancelling")

    def _reword(self, message: str) -> str:
        return self.order.item.reword(message).replace(str(self.output), self.order.output_name)

    def describe(self) -> dict[str, object]:
        return {
            "id": self.id,
            "name": self.order.output_name,
            "state": self.state,
            "done": self.done,
            "total": self.total,
            "secondsLeft": self.seconds_left,
            "error": self.error and self._reword(self.error),
            "notes": [self._reword(note) for note in self.notes],
        }


class Exports:
    def __init__(self, folder: Path, models: Models, notes: Notes) -> None:
        self._folder, self._models, self._notes = folder, models, notes
        self._worker = ThreadPoolExecutor(1, "export")
        self._changing = threading.Lock()  # an export's state
        self.all: dict[str, Export] = {}

    def __getitem__(self, id: str) -> Export:
        if export := self.all.get(id):
            return export
        raise RelumeError("That export is no longer in the studio. Export the file again.")

    def add(self, order: Order) -> Export:
        if len(self.all) >= MOST_EXPORTS:
            raise RelumeError(f"The list holds {MOST_EXPORTS} exports, its limit. Remove some.")
        id, mask = secrets.token_hex(8), order.item.mask
        export = Export(id, order, self._folder / id)
        export.folder.mkdir()
        with mask.lock:  # a copy, so that painting can go on
            if mask.path:
                export.mask = shutil.copyfile(mask.path, export.folder / "mask.png")
        self.all[id] = export
        self._worker.submit(self._run, export)
        return export

    def needs(self, item: Item) -> bool:
        return any(one.is_active and one.order.item is item for one in list(self.all.values()))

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
            with self._notes.collect(helpers=True) as export.notes:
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

        order = export.order
        render_file(
            order.item.path,
            export.output,
            controls=order.controls,
            model=self._models[order.model],
            mask=export.mask,
            codec=order.target.codec,
            progress=progress,
            **self._models.options,
        )
