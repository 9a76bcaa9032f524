"""Making and reading small real videos."""

import struct
from fractions import Fraction

import av
import numpy as np
from support import scenery, small_model

import relume

MODEL, ZERO = small_model(), relume.Controls(intensity=0)
LOSSLESS = {"codec": "ffv1", "pixel_format": "bgr0", "matrix": 0, "full_range": True}
MILLISECOND = Fraction(1, 1000)


def render(source, name, **options):
    options = {"model": MODEL, "threads": 1} | options
    return relume.render_file(source, source.with_name(name), **options).output


def pan(count, width=96, height=64):
    wide = scenery(width + count, height)
    return [wide[:, i : i + width].copy() for i in range(count)]


def write_clip(
    path,
    images,
    *,
    times=None,
    time_base=Fraction(1, 30),
    rate=30,
    codec="libx264",
    pixel_format="yuv420p",
    matrix=1,
    full_range=False,
    transfer=2,
    sound=None,
    sound_start=0.0,
    prepare=None,
    options=None,
    encoder_options=None,
    seconds_of_sound=0.5,
):
    """`prepare(file, video)` may add to the file, and return packets to put in it."""
    with av.open(f"file:{path}", "w", container_options=options or {}) as file:
        usual = {"crf": "8"} if codec == "libx264" else {}
        video = file.add_stream(codec, rate, usual | (encoder_options or {}))
        context = video.codec_context
        context.height, context.width = images[0].shape[:2]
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
        for time, image in zip(times or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format=pixel_format,
                dst_colorspace="ITU709" if matrix == 1 else "ITU601",
                dst_color_range=1 + full_range,
            )
            frame.pts, frame.time_base, frame.colorspace = time, time_base, matrix
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            tone = np.sin(np.arange(int(48000 * seconds_of_sound), dtype=np.float32) * 0.06) / 2
            frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
            frame.sample_rate, frame.time_base, frame.pts = (
                48000,
                Fraction(1, 48000),
                int(sound_start * 48000),
            )
            file.mux([*audio.encode(frame), *audio.encode()])
    return path


def planes_of(frame):
    """Views of a planar frame's samples."""
    dtype = np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes]


def frame_from(pixel_format, width, height, *planes):
    frame = av.VideoFrame(width, height, pixel_format)
    for view, samples in zip(planes_of(frame), planes, strict=True):
        view[:] = samples
    return frame


def noise(pixel_format, width=48, height=32, seed=0):
    """Any samples that a planar format can hold, legal as colours or not."""
    frame, rng = av.VideoFrame(width, height, pixel_format), np.random.default_rng(seed)
    for view in planes_of(frame):
        view[:] = rng.integers(2 ** frame.format.components[0].bits, size=view.shape)
    return frame


def write_frames(path, frames, codec="ffv1", options=None, **settings):
    """`settings` are attributes of the encoder, and of the frames if they have them too."""
    with av.open(f"file:{path}", "w") as file:
        video = file.add_stream(codec, 25, options, width=frames[0].width, height=frames[0].height)
        for name, value in ({"pix_fmt": frames[0].format.name} | settings).items():
            setattr(video.codec_context, name, value)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = index, Fraction(1, 25)
            for name in settings.keys() & set(dir(frame)):
                setattr(frame, name, settings[name])
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return path


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name.encode()) + b"".join(parts)


def add_boxes(path, *boxes):
    """To the H.264 sample entry of an MP4 file that has its header last."""
    data, extra = bytearray(path.read_bytes()), b"".join(boxes)
    start = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.index(name, start)
        size = int.from_bytes(data[start - 4 : start])
        data[start - 4 : start] = (size + len(extra)).to_bytes(4)
    end = start - 4 + size
    path.write_bytes(data[:end] + extra + data[end:])
    return path


def times_of(path):
    return [frame.pts * frame.time_base for frame in frames_of(path)]


def rgb_frames_of(path):
    return [frame.to_ndarray(format="rgb24") for frame in frames_of(path)]


def frames_of(path):
    with av.open(f"file:{path}") as file:
        return list(file.decode(video=0))


def packets_of(path, kind, index=0):
    with av.open(f"file:{path}") as file:
        return [(p.pts * p.time_base, bytes(p)) for p in file.demux(**{kind: index}) if p.size]


def interlaced_bar(path, top_first=True):
    """Four frames of a bar that moves four pixels with each field."""
    frames = []
    for index in range(4):
        luma = np.full((32, 64), 16, np.uint8)
        for field in (0, 1):
            left = 8 * index + 4 * field
            luma[(field == top_first) :: 2, left : left + 16] = 235
        frames.append(
            av.VideoFrame.from_ndarray(np.vstack([luma, np.full((16, 64), 128, "u1")]), "yuv420p")
        )
    order = "tff" if top_first else "bff"
    graph = av.filter.Graph()
    source = graph.add_buffer(width=64, height=32, format="yuv420p", time_base=Fraction(1, 25))
    graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
    flagged = [graph.vpush(frame) or graph.vpull() for frame in frames]
    return write_frames(path, flagged, "libx264", {"flags": "+ildct", "crf": "4"})
