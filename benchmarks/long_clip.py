"""H.264 clips of any length to measure with."""

import itertools
from pathlib import Path

import av
import numpy as np

from relume.bench import moving_frames
from relume.geometry import Size

RATE, SHOT = 30, 48


def write_clip(path: Path, size: Size, frames: int) -> Path:
    """A camera that moves to and fro with no cut, and silence as its sound."""
    shot = list(moving_frames(size, min(frames, SHOT)))
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", RATE, {"preset": "veryfast", "crf": "20"})
        video.width, video.height = size
        video.codec_context.colorspace = 6  # which the conversion from RGB uses
        sound = file.add_stream("aac", 48_000, layout="mono")
        for image in itertools.islice(itertools.cycle(shot + shot[-2:0:-1]), frames):
            silence = np.zeros((1, sound.rate // RATE), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate = sound.rate
            file.mux(video.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            file.mux(sound.encode(samples))
        file.mux([*video.encode(), *sound.encode()])
    return path
