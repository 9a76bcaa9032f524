"""A video job: its frames are encoded in segments, and joined with the other streams at the end."""

import contextlib
import itertools
import logging
import secrets
from pathlib import Path

from relume.errors import RelumeError
from relume.files import check_output, sync
from relume.geometry import Size
from relume.jobs.segments.identity import digest
from relume.jobs.segments.job import Written
from relume.jobs.segments.run import Run, running
from relume.jobs.segments.store import JOINED, Store
from relume.jobs.settings import Settings
from relume.jobs.setup import How, Ran
from relume.jobs.video import PIECE, Clip, encoding_errors
from relume.jobs.video_options import VideoOptions
from relume.media import codecs, compare
from relume.media.display import Viewing
from relume.media.video import encoding, pieces
from relume.media.video.reader import VideoReader
from relume.media.video.writer import VideoWriter
from relume.pipeline.upscaler import checked_size

_log = logging.getLogger("relume")


def _clip(reader: VideoReader, target: Path, settings: Settings, codec: str | None) -> Clip:
    container, traits = codecs.container_for(target, codec), reader.footage.traits
    if settings.upscaling:
        size = checked_size(reader.path, Size(*traits.upright_size), settings.upscaling.factor)
        traits = traits.enlarged(*size)
    wanted = traits.with_upright_size(*compare.size(settings.compare, *traits.upright_size))
    return Clip(
        reader.footage, encoding.choose(wanted, container, codec, settings.quality), settings
    )


def _publish(run: Run, target: Path) -> None:
    joined = run.store.folder / JOINED
    sync(joined)
    check_output(target, overwrite=run.overwrite)  # it may have appeared during a long job
    run.store.claim(0)
    joined.replace(target)
    sync(target.parent)


def render_video(
    source: Path, target: Path, store: Store, settings: Settings, options: VideoOptions, how: How
) -> tuple[Written, Ran]:
    if settings.backbuffer:
        raise RelumeError(f"--backbuffer is for pictures, but {source} is a video. Leave it out.")
    if settings.layer is not None:
        _log.warning("%s is no EXR, so --layer has no effect on it.", source)
    start, end = options.span
    reader = VideoReader(source, start=start, end=end, deinterlace=options.deinterlace)
    with contextlib.closing(reader):
        clip = _clip(reader, target, settings, options.codec)
        chosen = clip.encoding
        if settings.viewing != Viewing() and not chosen.traits.is_hdr:
            _log.warning("%s is not HDR, so the HDR options have no effect on it.", source)
        elif settings.viewing != Viewing() and not settings.renders:
            _log.warning("%s stays HDR, so the options for tone mapping have no effect.", source)
        own: dict[str, object] = {
            "codec": chosen.codec.name,
            "start": float(start or 0),
            "deinterlace": options.deinterlace,
            "encoder's header": digest([chosen.pixel_format, chosen.header]),
        }
        # A playlist's own dates say nothing of its parts, so those are always compared.
        stamp = secrets.token_hex() if reader.is_playlist else str(end)
        with (
            running(clip, target, store, how, own, stamp) as run,
            encoding_errors(clip),
            contextlib.closing(VideoWriter(store.folder / JOINED, reader, chosen)) as writer,
        ):
            written = run.render(reader.expected_frames())
            if len(run.segments) > 1:
                _log.info("Joining %d segments.", len(run.segments))
            parts = (pieces.read(store.path(segment.first) / PIECE) for segment in run.segments)
            writer.write(itertools.chain.from_iterable(parts))
            _publish(run, target)
    return written, run.ran
