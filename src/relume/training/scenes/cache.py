"""What takes minutes to make and never changes, kept between runs."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from relume.errors import RelumeError


def cached(name: str, key: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, once for each `repr(key)`. Other processes wait for it."""
    root = Path(os.environ.get("RELUME_CACHE") or Path.home() / ".cache" / "relume").absolute()
    folder = root / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                partial.mkdir(exist_ok=True)
                try:
                    make(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise RelumeError(
            f"Cannot fill the cache {folder}: {error.strerror or error}. Check its permissions and "
            "free space, or set RELUME_CACHE to another folder."
        ) from error
    return folder
