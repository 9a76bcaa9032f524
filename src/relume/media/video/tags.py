"""The text that a file and its streams carry: titles, dates, places, languages."""

import logging

from av.stream import Stream

from relume.media.codecs import Container

# These describe the old encoding, or are written anew by the muxer.
_STALE = ("duration", "bps", "number_of_", "_statistics_", "encoder", "alpha_mode", "vendor_id")
_BRANDS = ("major_brand", "minor_version", "compatible_brands")
# What both MP4 and QuickTime have a place of their own for.
_MP4_FILE = {"title", "artist", "album", "date", "comment", "description", "genre", "copyright"}
_MP4_FILE |= {"location", "keywords", "creation_time", "timecode"}
_MP4_STREAM = {"title", "language", "handler_name", "creation_time", "timecode"}
_MP4_STREAM |= {"filename", "mimetype", "stereo_mode"}  # held in other ways
_log = logging.getLogger("relume")


def replace_invalid(tags: dict[str, str]) -> None:
    """In place: bytes that are not UTF-8, which no output may hold, become U+FFFD."""

    def valid(text: str) -> str:
        return text.encode(errors="surrogateescape").decode(errors="replace")

    replaced = {valid(key): valid(value) for key, value in tags.items()}
    tags.clear()
    tags.update(replaced)


def current(tags: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in tags.items() if not k.lower().startswith(_STALE + _BRANDS)}


def unusual_for_mp4(tags: dict[str, str]) -> list[str]:
    """The file's tags that need MP4's other way of storing them, as keys and values."""
    return [key for key in tags if key.lower() not in _MP4_FILE and not key.startswith("location-")]


def copy_stream_tags(source: Stream, copy: Stream, container: Container) -> None:
    tags = current(source.metadata)
    if "name" in tags and "title" not in tags:  # as FFmpeg reads an MP4 track's title
        tags["title"] = tags.pop("name")
    if not container.is_matroska and (lost := [k for k in tags if k.lower() not in _MP4_STREAM]):
        _log.warning("The output cannot hold stream %d's tags %s.", source.index, ", ".join(lost))
    copy.metadata.update(tags)
    copy.disposition = source.disposition
