"""Small video and stills as people have them: scaled down, compressed, and without guides."""

import io
import itertools
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation
from numpy.random import Generator
from PIL import Image

from relume.arrays import Array
from relume.backends import flow
from relume.training.upscaling.clips import STILL, VIDEO, Clip, floats

_KERNELS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.BOX,
    Image.Resampling.BILINEAR,
)
# Encoder, decoder, and the range of its constant rate factor from very good to poor streaming.
_CODECS = (("libx264", "h264", 12, 28), ("libx264", "h264", 12, 28), ("libvpx-vp9", "vp9", 12, 40))
_CAREFUL = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


def _reduced(rng: Generator, target: Array, side: int) -> Array:
    kernel = _KERNELS[rng.integers(len(_KERNELS))]
    return np.array([Image.fromarray(frame).resize((side, side), kernel) for frame in target])


def _through_codec(rng: Generator, frames: Array) -> Array:
    writer, reader, best, worst = _CODECS[rng.integers(len(_CODECS))]
    encoder, decoder = av.CodecContext.create(writer, "w"), av.CodecContext.create(reader, "r")
    assert isinstance(encoder, av.VideoCodecContext)
    assert isinstance(decoder, av.VideoCodecContext)
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt, encoder.time_base, encoder.bit_rate = "yuv420p", Fraction(1, 30), 0
    encoder.framerate, encoder.thread_count, decoder.thread_count = Fraction(30), 1, 1
    encoder.options = {"crf": str(rng.integers(best, worst + 1))}
    if writer == "libx264":  # or with AVX-512, each run gives other pictures
        encoder.options["x264-params"] = "cpu-independent=1"
    packets = []
    for number, rgb in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
        frame = frame.reformat(format="yuv420p", interpolation=_CAREFUL, threads=1)
        frame.pts = number
        packets += encoder.encode(frame)
    decoded = (
        f for packet in (*packets, *encoder.encode(None), None) for f in decoder.decode(packet)
    )
    return np.array(
        [f.to_ndarray(format="rgb24", interpolation=_CAREFUL, threads=1) for f in decoded]
    )


def video(rng: Generator, target: Array, side: int) -> Clip:
    """From targets of 8 bits. The motion is optical flow, so that training meets its errors."""
    colour, estimator = _through_codec(rng, _reduced(rng, target, side)), flow.Estimator()
    motion = np.zeros((*colour.shape[:3], 2), np.float16)
    for index, frames in enumerate(itertools.pairwise(floats(colour)), 1):
        if found := estimator(*frames):
            motion[index] = found.vectors
    return Clip(VIDEO, colour, target, np.zeros((len(colour), 2), np.float32), motion)


def still(rng: Generator, target: Array, side: int) -> Clip:
    """From one target of 8 bits. A third have been through JPEG."""
    colour = _reduced(rng, target[None], side)
    if rng.random() < 1 / 3:
        quality, subsampling = int(rng.integers(70, 96)), int(rng.choice([0, 2]))
        Image.fromarray(colour[0]).save(
            file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling
        )
        colour = np.asarray(Image.open(file))[None]
    return Clip(STILL, colour, target[None], np.zeros((1, 2), np.float32))
