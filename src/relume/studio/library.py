"""The pictures and videos that the user has opened."""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from relume.errors import RelumeError
from relume.studio.masks import Mask
from relume.studio.notes import Notes
from relume.studio.sources import Source, as_rgba, open_source

MOST_ITEMS = 200
_EXAMPLE = Path(__file__).with_name("courtyard.png")
_LONGEST_NAME = 255
_THUMBNAIL = 160, 160


@dataclass(frozen=True, eq=False)
class Item:
    id: str
    name: str  # the user's own. It is shown and offered for downloads, and is never a path here
    path: Path
    source: Source
    mask: Mask
    notes: list[str]

    @property
    def thumbnail(self) -> Path:
        return self.path.with_name("thumbnail.png")

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def mask_name(self) -> str:
        return f"{self.stem}.mask.png"

    def reword(self, message: str) -> str:
        return message.replace(str(self.path), self.name)


def _shown_name(given: str) -> str:
    name = re.split(r"[/\\]", given)[-1][-_LONGEST_NAME:]
    return "".join(c if c.isprintable() else " " for c in name).strip().rstrip(".") or "picture"


class Library:
    def __init__(self, folder: Path, notes: Notes) -> None:
        self.folder, self._notes = folder, notes
        self.items: dict[str, Item] = {}

    def __getitem__(self, id: str) -> Item:
        if item := self.items.get(id):
            return item
        raise RelumeError("That file is no longer open in the studio. Reload the page.")

    @contextlib.contextmanager
    def place_for(self, name: str) -> Iterator[Path]:
        """Where to write a new file. It is removed again unless the block succeeds."""
        if len(self.items) >= MOST_ITEMS:
            raise RelumeError(f"{MOST_ITEMS} files are open, which is the limit. Close some.")
        folder = self.folder / secrets.token_hex(8)
        suffix = PurePosixPath(_shown_name(name)).suffix
        with contextlib.ExitStack() as failure:
            folder.mkdir()
            failure.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder / f"input{suffix if re.fullmatch('[.][A-Za-z0-9]{1,8}', suffix) else ''}"
            failure.pop_all()

    def add(self, path: Path, name: str) -> Item:
        name = _shown_name(name)
        try:
            with self._notes.collect() as notes:
                source, first = open_source(path)
        except RelumeError as error:
            raise RelumeError(str(error).replace(str(path), name)) from error
        item = Item(path.parent.name, name, path, source, Mask(path.parent, source.size), notes)
        small = Image.fromarray(as_rgba(first))
        small.thumbnail(_THUMBNAIL)
        small.save(item.thumbnail)
        self.items[item.id] = item
        return item

    def add_example(self) -> None:
        with self.place_for(_EXAMPLE.name) as path:
            shutil.copyfile(_EXAMPLE, path)
            self.add(path, _EXAMPLE.name)

    def remove(self, item: Item) -> None:
        self.items.pop(item.id, None)
        shutil.rmtree(item.path.parent, ignore_errors=True)
