"""What was found out about a GPU, kept in Triton's own cache beside the kernels it concerns."""

import contextlib
import functools
import hashlib
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    return _digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])


class Notes:
    """Short texts by subject. Any change of the GPU, the kernels or the libraries starts afresh.

    A note that cannot be read or written only means that the work is done again.
    """

    def __init__(self, *setting: object) -> None:
        self._key = _digest(*setting, triton.__version__, torch.__version__, _source_digest())

    def read(self, subject: str) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if path := get_cache_manager(self._key).get_file(f"relume-{_digest(subject)}"):
                return Path(path).read_text()
        return None

    def write(self, subject: str, text: str) -> None:
        with contextlib.suppress(OSError):
            get_cache_manager(self._key).put(text, f"relume-{_digest(subject)}", binary=False)
