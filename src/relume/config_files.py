"""Small settings files that people type."""

import codecs
from collections.abc import Iterable
from pathlib import Path

from relume.errors import RelumeError


def read_text(path: Path, most_bytes: int = 1 << 14, kind: str = "a few lines of TOML") -> str:
    """As any editor saves it. A foreign code page spoils only what is not ASCII."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise RelumeError(f"{error.strerror}. Check the file's permissions.") from error
    if len(data) > most_bytes:
        raise RelumeError(f"It is over {most_bytes:,} bytes. It should be {kind}.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def nearest(word: str, choices: Iterable[str], kind: str) -> str:
    """A sentence that suggests the nearest choice, or lists them all."""
    import difflib

    names = list(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The {kind} are {', '.join(names)}."
