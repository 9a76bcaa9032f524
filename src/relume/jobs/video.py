"""Streaming a video through a renderer, one frame in memory at a time."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import av

from relume.arrays import Array
from relume.errors import RelumeError
from relume.media.codecs import Codec, Container
from relume.media.video_reader import VideoReader
from relume.media.video_writer import VideoWriter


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
