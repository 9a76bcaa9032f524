"""Writing files so that a partial one never has the final name."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from relume.errors import RelumeError


def check_output(path: Path, *, overwrite: bool) -> None:
    # os.path answers False for a name that is too long, where pathlib raises.
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise RelumeError(f"The output {path} is a folder or a device. Give the name of a file.")
    if os.path.lexists(path) and not overwrite:
        raise RelumeError(f"{path} exists already. Choose another name, or pass --overwrite.")


@contextlib.contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty file beside `path`, and give it that name if the block succeeds."""
    partial = path.with_name(f".relume-{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        check_output(path, overwrite=overwrite)  # it may have appeared during a long job
        partial.replace(path)
    except OSError as error:
        raise RelumeError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the folder's permissions and free space, or choose another output."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
