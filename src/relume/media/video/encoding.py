"""Choosing the codec and pixel format that keep the most of a video, and encoding with them.

Frames are encoded in segments that can be joined into one stream. docs/storage.md has their format.
"""

import contextlib
import logging
import os
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
from av.codec.context import Flags
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.frame import PictureType

from relume.errors import RelumeError
from relume.media.video import side_data
from relume.media.video.codecs import CODECS, DEFAULT_QUALITY, LOSSLESS, Codec, VideoContainer
from relume.media.video.stream_info import (
    BT2020,
    LIMITED,
    Coding,
    Samples,
    StreamInfo,
    matrix_for_size,
)

_PASS_THROUGH = {"h264": "x264-params", "hevc": "x265-params", "av1": "svtav1-params"}
_HDR_DEPTH = 10
_MOST_THREADS = 8  # more would only hold more frames, while the network sets the pace

_HEAD = struct.Struct("<qq?II")  # timestamp, duration, key frame, bytes of picture and of alpha
_ALPHA: Any = "matroska_block_additional"  # where VP9 keeps it

_log = logging.getLogger("relume")


@contextlib.contextmanager
def keep_priority() -> Iterator[None]:
    """Under root, SVT-AV1 makes the thread that opens it real-time, and its own threads too.

    Every later thread and process would inherit that, and starve the rest of the machine.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) == os.SCHED_FIFO:
        yield
        return
    policy, priority, others = os.sched_getscheduler(0), os.sched_getparam(0), _real_time_threads()
    try:
        yield
    finally:
        for thread in _real_time_threads() - others:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, policy, priority)


def _real_time_threads() -> set[int]:
    found = set()
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it may have ended
            if os.sched_getscheduler(int(task.name)) == os.SCHED_FIFO:
                found.add(int(task.name))
    return found


@dataclass(frozen=True)
class Encoding:
    container: VideoContainer
    codec: Codec
    encoder: str
    pixel_format: str  # as the encoder takes it
    options: dict[str, str]
    info: StreamInfo  # of the output
    threads: int = 1
    header: bytes = b""  # what the encoder puts before the first frame

    def configure(self, context: av.VideoCodecContext) -> None:
        info = self.info
        context.width, context.height = info.width, info.height
        context.pix_fmt, context.options = self.pixel_format, dict(self.options)
        context.time_base, context.framerate = info.time_base, info.rate
        context.colorspace, context.color_range = info.coding.matrix, info.coding.range
        context.color_trc, context.color_primaries = info.transfer, info.primaries
        context.field_order = info.field_order
        context.thread_count, context.thread_type = min(self.threads, _MOST_THREADS), "AUTO"
        if info.pixel_aspect:
            context.sample_aspect_ratio = info.pixel_aspect

    def open(self) -> av.VideoCodecContext:
        """An encoder whose packets suit any stream that `configure` has set up."""
        os.environ.setdefault("SVT_LOG", "0")  # the AV1 encoder has no other way to be quiet
        context = cast(av.VideoCodecContext, av.CodecContext.create(self.encoder, "w"))
        self.configure(context)
        context.flags |= Flags.global_header
        with keep_priority():
            context.open()
        return context

    def tried(self) -> "Encoding | None":
        """With its header. Only opening an encoder tells whether it takes a size and rate."""
        try:
            encoder = self.open()
            encoder.encode(None)
        except av.FFmpegError:
            return None
        return replace(self, header=encoder.extradata or b"")


def _offers(
    codec: Codec, container: VideoContainer, lossless: bool
) -> dict[Samples, tuple[str, str]]:
    """What the codec can store, each with its encoder and pixel format."""
    offers = {}
    for encoder in (codec.encoder, "libx264rgb") if codec.name == "h264" else (codec.encoder,):
        if encoder not in av.codecs_available:
            continue
        for layout in av.Codec(encoder, "w").video_formats or ():
            samples = Samples.of(layout)
            if layout.name not in (samples.planar_format, "bgr0", "bgra"):
                continue
            # Few players open the rest.
            usual = samples.kind in ("420", "422", "444")
            clear = codec.name in ("ffv1", "prores") or (
                (codec.name, samples.kind) == ("vp9", "420") and container.is_matroska
            )
            # H.264's decoders give grey back as YUV, and in a range of their own choosing.
            exact = lossless and (samples.kind != "grey" or codec.name == "ffv1")
            if (usual or exact) and (clear or not samples.alpha):
                offers[samples] = encoder, layout.name
    return offers


def _closest(info: StreamInfo, codec: Codec, offers: list[Samples], lossless: bool) -> Samples:
    source, (across, down) = info.samples, info.samples.steps
    if source.kind == "grey" or (source.kind == "rgb" and not lossless and codec.name != "prores"):
        across, down = 2, 2  # the one that plays everywhere

    def misfit(samples: Samples) -> tuple[float, ...]:
        x, y = samples.steps
        even_only = codec.name in ("h264", "hevc")
        return (
            even_only and bool(info.width % x or info.height % y),
            samples.kind in ("rgb", "grey") and samples.kind != source.kind,
            samples.alpha != source.alpha,
            max(0, min(source.depth, 16) - samples.depth),
            lossless and samples.kind != source.kind,
            x > across or y > down,
            abs(x * y - across * down),
            samples.depth,
        )

    return min(offers, key=misfit)


def _output_traits(source: StreamInfo, codec: Codec, samples: Samples) -> StreamInfo:
    coding, location = source.coding, source.chroma_location
    if source.samples.kind == "rgb" and samples.kind != "rgb":
        wide = source.is_hdr or source.primaries == BT2020
        matrix = BT2020 if wide else matrix_for_size(source.width, source.height)
        coding, location = Coding(matrix, LIMITED), "center"  # as the scaler makes it
    if codec.name == "prores":
        coding = replace(coding, range=LIMITED)
    location = location if samples.steps != (1, 1) else None
    return replace(source, samples=samples, coding=coding, chroma_location=location)


def _prores_profile(samples: Samples, quality: int) -> str:
    if samples.kind == "444":
        return "4444xq" if quality >= 90 else "4444"
    return ("proxy", "lt", "standard", "hq", "hq")[quality // 25]


def _options(codec: Codec, info: StreamInfo, quality: int) -> dict[str, str]:
    options, parameters = dict(codec.options), side_data.encoder_parameters(info, codec)
    if quality == LOSSLESS and codec.lossless:
        (parameters if codec.name in ("hevc", "av1") else options).update(codec.lossless)
    elif codec.crf:
        worst, best = codec.crf
        options["crf"] = str(round(worst + (best - worst) * (quality - 1) / 98))
    if codec.name == "prores":
        options["profile"] = _prores_profile(info.samples, quality)
    if codec.name == "h264":
        parameters["cpu-independent"] = "1"  # or with AVX-512, each run gives other bytes
    if codec.name == "hevc":
        options["a53cc"] = "1"
        # With `info`, the header would name the CPU and the threads, and differ between machines.
        parameters |= {"log-level": "none", "info": "0"}
    if info.interlaced and codec.name in ("h264", "prores", "ffv1") and info.height % 4 == 0:
        options["flags"] = "+ildct"
    if info.chroma_location:
        options["chroma_sample_location"] = info.chroma_location
    if parameters:
        options[_PASS_THROUGH[codec.name]] = ":".join(f"{k}={v}" for k, v in parameters.items())
    return options


def _report(source: StreamInfo, encoding: Encoding, quality: int | None) -> None:
    name, before, after = encoding.codec.name, source.samples, encoding.info.samples
    if after.depth < before.depth:
        if source.is_hdr and after.depth < _HDR_DEPTH:
            raise RelumeError(
                f"The video is HDR, and {name} holds only {after.depth} of its {before.depth} bits "
                "here. Choose hevc or av1 with --codec."
            )
        _log.warning(
            "%s holds %d bits, not %d. ffv1 keeps up to 16.", name, after.depth, before.depth
        )
    if before.alpha and not after.alpha:
        _log.warning("The video's transparency is left out. prores, ffv1 and vp9 in .webm keep it.")
    coarser = any(new > old for old, new in zip(before.steps, after.steps, strict=True))
    if before.kind != "grey" and (coarser or (quality == LOSSLESS and after.kind != before.kind)):
        _log.warning("The video's %s colour becomes %s. ffv1 keeps it.", before, after)
    if (
        name in ("h264", "hevc")
        and (source.width | source.height) % 2
        and after.kind != before.kind
    ):
        _log.warning("An odd size needs %s colour, which some players cannot open.", after)
    if encoding.info.coding.range != source.coding.range and before.kind != "rgb":
        _log.warning("%s has no full range, so the levels are scaled to the limited one.", name)
    if quality == LOSSLESS and encoding.codec.lossless is None:
        _log.warning("%s is never lossless; its best profile is used.", name)
    if quality not in (None, LOSSLESS) and name == "ffv1":
        _log.warning("ffv1 is always lossless, so the quality has no effect.")


def choose(
    source: StreamInfo, container: VideoContainer, name: str | None, quality: int | None
) -> Encoding:
    """Without a name, the container's first codec that keeps the depth and the transparency."""
    candidates = []
    for codec in (CODECS[known] for known in ([name] if name else container.codecs)):
        lossless = codec.lossless is not None and (quality == LOSSLESS or codec.name == "ffv1")
        if offers := _offers(codec, container, lossless):
            samples = _closest(source, codec, list(offers), lossless)
            info = _output_traits(source, codec, samples)
            options = _options(codec, info, quality or DEFAULT_QUALITY)
            candidates.append(Encoding(container, codec, *offers[samples], options, info))

    def loss(encoding: Encoding) -> tuple[int, ...]:
        before, after = source.samples, encoding.info.samples
        return (
            before.alpha and not after.alpha,
            quality == LOSSLESS and (after.kind != before.kind or encoding.codec.lossless is None),
            max(0, before.depth - after.depth),
            source.is_hdr and encoding.codec.name == "h264",  # few players show its HDR
        )

    for candidate in sorted(candidates, key=loss):
        if encoding := candidate.tried():
            if candidate is not candidates[0]:
                _log.info("The codec is %s, which suits this video best.", encoding.codec.name)
            _report(source, encoding, quality)
            return encoding
    raise RelumeError(
        f"{name or ' or '.join(container.codecs)} cannot encode {source.width}x{source.height} "
        f"frames at {float(source.rate):.4g} a second. Choose another --codec: ffv1, in .mkv, "
        "takes the most."
    )


class SegmentWriter:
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


def read_segment(path: Path) -> Iterator["av.Packet[Any]"]:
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
