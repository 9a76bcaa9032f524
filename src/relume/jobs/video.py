"""Streaming a video through a renderer, one frame in memory at a time."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import av

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write
from relume.jobs.video_options import VideoOptions
from relume.media import codecs
from relume.media.codecs import Codec, Container
from relume.media.video_reader import VideoReader
from relume.media.video_writer import VideoWriter


class Render(Protocol):
    def __call__(self, frame: Array, /, *, reset: bool) -> Array: ...


def render_clip(
    source: Path,
    target: Path,
    options: VideoOptions,
    prepare: Callable[[int, int], Render],
    *,
    overwrite: bool,
    progress: Callable[[int, int | None], None],
    compare: Callable[[Array, Array], Array] | None = None,
) -> int:
    """Returns the number of frames.

    `prepare` is called once, with the upright width and height, when the job is known to be
    possible. `compare` makes one picture of a frame before and after.
    """
    frames, writer = 0, None
    with contextlib.closing(VideoReader(source)) as reader:
        encoding, total = codecs.choose(target, options.codec), reader.expected_frames()
        render = prepare(reader.stream.width, reader.stream.height)
        with atomic_write(target, overwrite=overwrite) as partial:
            try:
                writer = VideoWriter(partial, reader, *encoding)
                progress(frames, total)
                for item in reader:
                    if isinstance(item, av.VideoFrame):
                        writer.write_frame(render(writer.colour.to_rgb(item), reset=False), item)
                        frames += 1
                        progress(frames, total)
                    else:
                        writer.write_packet(item)
                writer.finish()
            except av.FFmpegError as error:
                if isinstance(error, OSError):
                    raise  # a full disk, say, which is reported with the output's name
                raise RelumeError(
                    f"Cannot encode {source} as {encoding[1].encoder} in {encoding[0].format} "
                    f"({error.strerror}). Try another codec or container."
                ) from error
            finally:
                if writer:
                    with contextlib.suppress(av.FFmpegError):
                        writer.close()
    return frames


def render_video(
    reader: VideoReader,
    output: Path,
    encoding: tuple[Container, Codec],
    render: Callable[[Array], Array],
    progress: Callable[[int, int | None], None],
) -> int:
    """Returns the number of frames."""
    frames, total, writer = 0, reader.expected_frames(), None
    try:
        writer = VideoWriter(output, reader, *encoding)
        progress(frames, total)
        for item in reader:
            if isinstance(item, av.VideoFrame):
                writer.write_frame(render(writer.colour.to_rgb(item)), item)
                frames += 1
                progress(frames, total)
            else:
                writer.write_packet(item)
        writer.finish()
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise  # a full disk, say, which the caller reports with the output's name
        raise RelumeError(
            f"Cannot encode {reader.path} as {encoding[1].encoder} in {encoding[0].format} "
            f"({error.strerror}). Try another codec or container: .mkv with ffv1 takes the most."
        ) from error
    finally:
        if writer:
            with contextlib.suppress(av.FFmpegError):
                writer.close()
    return frames
