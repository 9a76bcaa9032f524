"""The names of files, as callers give them."""

import os
from pathlib import Path

from relume.errors import RelumeError
from relume.media.patterns import Pattern

Name = str | os.PathLike[str]
Source = Path | Pattern  # one file for all frames, or one for each


def path_of(option: str, name: object) -> Path:
    text = os.fspath(name) if isinstance(name, str | os.PathLike) else None
    if not (isinstance(text, str) and text) or "\0" in text:
        raise RelumeError(f"{option} is {name!r:.60}. Give the name of a file.")
    return Path(text)


def source_of(option: str, name: Name | None) -> Source | None:
    return None if name is None else Pattern.of_input(path := path_of(option, name)) or path


def choice_of(option: str, name: Name) -> Pattern | str:
    """For an option that takes a pattern or a word."""
    return Pattern.parse(path_of(option, name)) or os.fspath(name)
