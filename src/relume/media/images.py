"""Reading and writing picture files of any format."""

import contextlib
import itertools
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path

from relume.errors import RelumeError
from relume.files import atomic_write, open_input
from relume.media import formats
from relume.media.fitting import Fitter
from relume.media.formats import Format
from relume.media.picture import Picture, Request


def identify(path: Path) -> Format | None:
    """By content. None if the file is no picture."""
    with open_input(path) as file:
        return formats.identify(file.read(formats.SNIFFED_BYTES))


def unknown(path: Path) -> RelumeError:
    names = ", ".join(format.name for format in formats.FORMATS)
    return RelumeError(
        f"Cannot read {path}: it is damaged, or not a picture. Export it again as one of {names}."
    )


@contextlib.contextmanager
def decoding(path: Path) -> Generator[None]:
    """Each decoder has its own errors for a broken file, down to IndexError and SyntaxError."""
    try:
        yield
    except (RelumeError, ImportError):
        raise
    except MemoryError as error:
        raise RelumeError(
            f"There is not enough memory to read {path}. Close other programs, or scale it down."
        ) from error
    except Exception as error:
        raise RelumeError(
            f"Cannot read {path}: the picture is damaged or cut short ({error!s:.200}). "
            "Copy or export it again."
        ) from error


def read_all(request: Request) -> Generator[Picture]:
    """Each frame or page, decoded when it is asked for."""
    if not (format := identify(request.path)):
        raise unknown(request.path)
    with open_input(request.path) as file, decoding(request.path):
        count = 0
        for picture in format.module.read(file, request):
            count += 1
            yield replace(picture, format=format.name)
        if not count:
            raise ValueError("it has no frames")


def read(request: Request) -> Picture:
    """The first frame or page."""
    with contextlib.closing(read_all(request)) as pictures:
        return next(pictures)


def format_for(path: Path) -> Format:
    if not (format := formats.BY_SUFFIX.get(path.suffix.lower())):
        raise RelumeError(
            f"The input is a picture, which cannot be written as {path.name}. End the output's "
            f"name in one of {', '.join(format.suffixes[0] for format in formats.FORMATS)}."
        )
    return format


def write(
    path: Path,
    pictures: Iterable[Picture],
    format: Format,
    quality: int | None,
    *,
    overwrite: bool,
    scratch: Path | None = None,
) -> None:
    """`pictures` are taken one at a time. What `format` cannot hold is named in a warning."""
    rest = map(Fitter(format), pictures)
    with (
        atomic_write(path, overwrite=overwrite, scratch=scratch) as partial,
        partial.open("w+b") as file,
    ):
        first = next(rest)
        try:
            if first.count > 1:
                format.module.write_frames(file, itertools.chain([first], rest), quality)
            else:
                format.module.write(file, first, quality)
        except (RelumeError, OSError, MemoryError, ImportError):
            raise
        except Exception as error:  # most often damaged metadata, which decoders let pass
            raise RelumeError(
                f"Cannot write {path} as {format.name} ({error!s:.200}). "
                "Choose another format: PNG and EXR take the most."
            ) from error
