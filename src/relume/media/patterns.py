"""Names of numbered files, such as shot/f%04d.exr or shot/f####.exr."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from relume.errors import RelumeError

_NUMBER = re.compile(r"%%|%(?:0(\d))?d|(#+)")


@dataclass(frozen=True)
class Pattern:
    """Only the file's own name holds the number, so a folder may be called anything."""

    folder: Path
    before: str
    mark: str  # as it was typed
    digits: int
    after: str

    @classmethod
    def parse(cls, path: Path) -> "Pattern | None":
        places = [match for match in _NUMBER.finditer(path.name) if match[0] != "%%"]
        if not places:
            return None
        last = max(places, key=lambda match: (not match[2], match.start()))  # "#1 %d" has one
        before, after = path.name[: last.start()], path.name[last.end() :]
        digits = len(last[2]) if last[2] else int(last[1] or 1)
        return cls(
            path.parent, before.replace("%%", "%"), last[0], digits, after.replace("%%", "%")
        )

    @classmethod
    def of_input(cls, path: Path) -> "Pattern | None":
        """A file that exists under the exact name wins over a pattern."""
        return None if os.path.lexists(path) else cls.parse(path)

    def __getitem__(self, number: int) -> Path:
        return self.folder / f"{self.before}{number:0{self.digits}d}{self.after}"

    def __str__(self) -> str:
        return str(self.folder / f"{self.before}{self.mark}{self.after}")

    def numbers(self) -> list[int]:
        """Of the files that exist, in order. Raises if there are none."""
        form = re.compile(rf"{re.escape(self.before)}(-?[0-9]{{1,18}}){re.escape(self.after)}")
        try:
            matches = [
                match for path in self.folder.iterdir() if (match := form.fullmatch(path.name))
            ]
        except OSError as error:
            raise RelumeError(f"Cannot read {self}: {error.strerror}. Check the path.") from error
        found = sorted(int(m[1]) for m in matches if self[int(m[1])].name == m[0])
        if not found:
            hint = f", although {min(m[0] for m in matches)} exists" if matches else ""
            raise RelumeError(
                f"No file is named like {self}{hint}. Check the path and the number of digits."
            )
        return found
