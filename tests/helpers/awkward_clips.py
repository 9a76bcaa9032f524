"""Videos in which a frame is hard to find again, each with options to render it with."""

from fractions import Fraction

import av
from clips import LOSSLESS, write_clip

import relume


def repeating_times(path, images):
    with av.open(str(path), "w") as file:
        video = file.add_stream("ffv1", 25, width=48, height=32)
        for index, image in enumerate(images):
            (packet,) = video.encode(av.VideoFrame.from_ndarray(image, "rgb24"))
            packet.pts = packet.dts = min(index, 2)
            file.mux(packet)


def joined_recordings(path, images):
    path.write_bytes(write_clip(path, images[:7], sound="ac3").read_bytes() * 2)


SLOW = {"time_base": Fraction(5), "sound": "mp2", "seconds_of_sound": 2}
CLIPS = {
    "seek.mp4": (SLOW | {"encoder_options": {"g": "3"}}, {}),
    "open-gop.mkv": (SLOW | {"encoder_options": {"g": "3", "x264-params": "open-gop=1"}}, {}),
    "range.mkv": (SLOW | {"sound_start": 20}, {"start": 7, "end": 62}),
    "fields.mp4": ({"encoder_options": {"g": "2"}}, {"deinterlace": True}),
    "no-times.h264": ({}, {}),
    "guessed.avi": ({"encoder_options": {"g": "4"}}, {}),
    "options.mkv": (LOSSLESS, {"controls": relume.Controls(passes=2, scale=0.5, wrap=True)}),
    "repeats.mkv": (repeating_times, {}),
    "joined.ts": (joined_recordings, {}),
}


def write_awkward(path, images):
    """Returns its options."""
    clip, options = CLIPS[path.name]
    clip(path, images) if callable(clip) else write_clip(path, images, **clip)
    return options
