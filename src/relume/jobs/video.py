"""A video job: reading, rendering and writing run side by side, with a few frames in memory."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import av
import numpy as np

from relume.arrays import Array
from relume.engines.cores import usable_cores
from relume.errors import RelumeError
from relume.files import atomic_write
from relume.jobs.overlap import ahead, behind
from relume.jobs.video_frames import Compare, Frames, MakeProxy, Work
from relume.jobs.video_options import VideoOptions
from relume.media import codecs, hdr
from relume.media.video import encoding
from relume.media.video.decoder import Frame
from relume.media.video.reader import VideoReader
from relume.media.video.writer import VideoWriter

_DEPTH = 2  # frames read ahead, and as many that wait to be written
_MOST_PACKETS = 256


class Render(Protocol):
    def __call__(self, frame: Array, /, *, reset: bool) -> Array: ...


@dataclass
class _Step:
    """Packets of the other streams, and the frame that came after them."""

    packets: list["av.Packet[Any]"] = field(default_factory=list)
    work: Work | None = None


def _steps(reader: VideoReader, frames: Frames) -> Iterator[_Step]:
    step = _Step()
    for item in reader:
        if isinstance(item, Frame):
            step.work = frames.unpack(item)
        else:
            step.packets.append(item)
        if step.work or len(step.packets) == _MOST_PACKETS:
            yield step
            step = _Step()
    yield step


def _run(
    reader: VideoReader,
    frames: Frames,
    render: Render,
    writer: VideoWriter,
    progress: Callable[[int, int | None], None],
) -> int:
    def write(step: _Step) -> None:
        for packet in step.packets:
            writer.write_packet(packet)
        if step.work:
            writer.write_frame(frames.pack(step.work))

    done, total = 0, reader.expected_frames()
    progress(done, total)
    with ahead(_steps(reader, frames), _DEPTH) as steps, behind(write, _DEPTH) as put:
        for step in steps:
            if work := step.work:
                work.rendered = render(work.shown, reset=not work.follows)
                done += 1
                total = total and max(total, done)
                progress(done, total)
            put(step)
    writer.finish()
    if total != done:
        progress(done, done)
    return done


def render_clip(
    source: Path,
    target: Path,
    options: VideoOptions,
    prepare: Callable[[int, int], Render],
    *,
    overwrite: bool,
    progress: Callable[[int, int | None], None],
    compare: Compare | None = None,
    proxy: MakeProxy = hdr.Proxy,
    threads: int | None = None,
) -> int:
    """Returns the number of frames.

    `prepare` is called once, with the upright width and height, when the job is known to be
    possible. `compare` makes one picture of a frame before and after.
    """
    start, end = options.span
    reader = VideoReader(source, start=start, end=end, deinterlace=options.deinterlace)
    with contextlib.closing(reader):
        container, wanted = codecs.container_for(target, options.codec), reader.traits
        width, height = wanted.upright_size
        if compare:
            blank = np.zeros((height, width, 3), np.uint8)
            wanted = wanted.with_upright_size(*compare(blank, blank).shape[1::-1])
        cores = threads if isinstance(threads, int) and threads > 0 else usable_cores()
        chosen = encoding.choose(wanted, container, options.codec, options.quality, cores)
        frames = Frames(reader.traits, chosen.traits, proxy, compare)
        render = prepare(width, height)
        with atomic_write(target, overwrite=overwrite) as partial:
            try:
                with contextlib.closing(VideoWriter(partial, reader, chosen)) as writer:
                    return _run(reader, frames, render, writer, progress)
            except MemoryError as error:
                raise RelumeError(
                    f"There is not enough memory to encode {width}x{height} frames as "
                    f"{chosen.codec.name}. Try --codec ffv1, or fewer --threads."
                ) from error
            except av.FFmpegError as error:
                if isinstance(error, OSError):
                    raise  # a full disk, say, which is reported with the output's name
                raise RelumeError(
                    f"Cannot encode {source} as {chosen.codec.name} in {target.suffix} "
                    f"({error.strerror}). Try another codec or container: .mkv with ffv1 takes "
                    "the most."
                ) from error
