"""Runs of encoded frames that can be joined into one stream. docs/scaling.md has the format."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.frame import PictureType

from relume.errors import RelumeError
from relume.media.video.encoding import Encoding

_HEAD = struct.Struct("<qq?II")  # timestamp, duration, key frame, bytes of picture and of alpha
_ALPHA: Any = "matroska_block_additional"  # where VP9 keeps it


class PieceWriter:
    def __init__(self, file: BinaryIO, encoding: Encoding) -> None:
        self._file, self._encoder = file, encoding.open()
        self._durations: dict[int, int] = {}  # by timestamp, while the encoder holds the frame
        if (self._encoder.extradata or b"") != encoding.header:
            raise RelumeError(
                f"The machines' {encoding.codec.name} encoders differ, so their segments would not "
                "join. Install the same version of PyAV on all of them."
            )

    def write(self, frame: av.VideoFrame) -> None:
        """Add a frame from `Planes`, at the time that it carries."""
        frame.pict_type = PictureType.NONE  # or the encoder would copy the source's key frames
        self._durations[frame.pts or 0] = frame.duration
        self._encode(frame)

    def finish(self) -> None:
        self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._encoder.encode(frame):
            time, side = packet.pts or 0, packet.get_sidedata(_ALPHA)
            alpha, duration = bytes(side) if side else b"", self._durations.pop(time, 0)
            head = _HEAD.pack(time, duration, packet.is_keyframe, packet.size, len(alpha))
            self._file.writelines([head, memoryview(packet), alpha])


def read(path: Path) -> Iterator["av.Packet[Any]"]:
    with path.open("rb") as file:
        while head := file.read(_HEAD.size):
            time, duration, is_key, size, alpha = _HEAD.unpack(head)
            packet: av.Packet[Any] = av.Packet(file.read(size))
            packet.pts, packet.duration, packet.is_keyframe = time, duration, is_key
            if alpha:
                side = PacketSideData(packet_sidedata_type_from_literal(_ALPHA), alpha)  # type: ignore[call-arg]
                side.update(file.read(alpha))
                packet.set_sidedata(side)
            yield packet
