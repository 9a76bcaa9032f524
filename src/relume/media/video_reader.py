"""Reading a video as a stream of frames and other tracks' packets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from relume.errors import RelumeError
from relume.limits import check_size

# FFmpeg also opens pictures and text files as if they were video.
_NOT_VIDEO = {"image2", "gif", "apng", "tty", "ico", "bin", "xbin", "adf", "idf", "webp_anim"}
_PICTURE_BRANDS = {"avif", "heic", "heix", "mif1"}


def file_url(path: Path) -> str:
    """So that FFmpeg never reads a name such as `concat:a` as a protocol."""
    return f"file:{path.absolute()}"


class VideoReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        unsupported = RelumeError(
            f"Cannot read {path}: it is damaged, or not a PNG, a JPEG or a video. "
            "Export it again as one of those."
        )
        try:
            options = {"protocol_whitelist": "file"}
            self.container = av.open(file_url(path), options=options, metadata_errors="replace")
        except av.FFmpegError as error:
            raise unsupported from error
        kind, streams = self.container.format.name, self.container.streams.video
        moving = [s for s in streams if Disposition.attached_pic not in s.disposition]
        brand = self.container.metadata.get("major_brand")
        still = kind in _NOT_VIDEO or kind.endswith("_pipe") or brand in _PICTURE_BRANDS
        try:
            if still or not moving or moving[0].codec_context is None:
                raise unsupported
            self.stream = moving[0]
            check_size(str(path), self.stream.width, self.stream.height)
        except RelumeError:
            self.close()
            raise

    def close(self) -> None:
        self.container.close()

    def _damaged(self, cause: str) -> RelumeError:
        return RelumeError(
            f"Cannot read {self.path}: the video is damaged or cut short ({cause}). Copy it again, "
            "or save what is left by re-encoding it with FFmpeg."
        )

    def expected_frames(self) -> int | None:
        if self.stream.frames:
            return self.stream.frames
        duration, rate = self.container.duration, self.stream.average_rate
        return round(duration * rate / av.time_base) if duration and rate else None

    def first_frame(self) -> av.VideoFrame:
        """Read on a container of its own, since seeking back is not reliable in every format."""
        again = VideoReader(self.path)
        try:
            return next(item for item in again if isinstance(item, av.VideoFrame))
        finally:
            again.close()

    def __iter__(self) -> Iterator["av.VideoFrame | av.Packet[Any]"]:
        """The video's frames in showing order, and between them the other streams' packets.

        An empty packet ends each of those streams.
        """
        frames, packets, end = 0, 0, 0.0
        try:
            for packet in self.container.demux():
                if packet.is_corrupt:
                    raise self._damaged(f"a broken packet after {frames} frames")
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index != self.stream.index:
                    yield packet
                    continue
                packets += packet.size > 0
                for frame in self.stream.decode(packet):
                    if frame.is_corrupt:
                        raise self._damaged(f"frame {frames + 1} is broken")
                    frames += 1
                    yield frame
        except av.FFmpegError as error:
            raise self._damaged(f"{error.strerror}, after {frames} frames") from error
        if not frames:
            raise self._damaged("it has no frames")
        self._check_whole(packets, end)

    def _check_whole(self, packets: int, end: float) -> None:
        """FFmpeg ends a truncated file without an error, so compare with what its header says."""
        kind = self.container.format.name
        if "mp4" in kind and packets < (listed := len(self.stream.index_entries)):
            raise self._damaged(f"it has {packets} of its {listed} frames")
        declared = (self.container.duration or 0) / av.time_base
        slack = 0.1 + 1.5 / float(self.stream.average_rate or 1)
        if "matroska" in kind and end < declared - slack:
            raise self._damaged(f"it ends at {end:.1f} of {declared:.1f} seconds")
