"""Making and reading small real videos."""

from fractions import Fraction

import av
import numpy as np
from support import scenery


def pan(count, width=96, height=64):
    wide = scenery(width + count, height)
    return [wide[:, i : i + width].copy() for i in range(count)]


def write_clip(
    path,
    pictures,
    *,
    times=None,
    time_base=Fraction(1, 30),
    codec="libx264",
    pixel_format="yuv420p",
    matrix=1,
    full_range=False,
    transfer=2,
    sound=None,
    sound_start=0.0,
    prepare=None,
    options=None,
):
    """`prepare(file, video)` may add to the file, and return packets to put in it."""
    with av.open(f"file:{path}", "w", container_options=options or {}) as file:
        video = file.add_stream(codec, 30, {"crf": "8"} if codec == "libx264" else {})
        context = video.codec_context
        context.height, context.width = pictures[0].shape[:2]
        context.pix_fmt, context.time_base, video.time_base = pixel_format, time_base, time_base
        context.colorspace, context.color_range, context.color_trc = (
            matrix,
            1 + full_range,
            transfer,
        )
        audio = sound and file.add_stream(sound, 48000, layout="stereo")
        if audio:
            audio.metadata["language"] = "fra"
        file.mux((prepare and prepare(file, video)) or [])
        for time, picture in zip(times or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(
                format=pixel_format,
                dst_colorspace="ITU709" if matrix == 1 else "ITU601",
                dst_color_range=1 + full_range,
            )
            frame.pts, frame.time_base, frame.colorspace = time, time_base, matrix
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            tone = np.sin(np.arange(24000, dtype=np.float32) * 0.06) / 2
            frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
            frame.sample_rate, frame.time_base, frame.pts = (
                48000,
                Fraction(1, 48000),
                int(sound_start * 48000),
            )
            file.mux([*audio.encode(frame), *audio.encode()])
    return path


def frames_of(path):
    with av.open(f"file:{path}") as file:
        return list(file.decode(video=0))


def packets_of(path, kind):
    with av.open(f"file:{path}") as file:
        return [(p.pts * p.time_base, bytes(p)) for p in file.demux(**{kind: 0}) if p.size]
