"""Takes: stretches of a clip, cropped and varied, as one stream is to see them."""

from fractions import Fraction
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator

from relume.arrays import Array
from relume.backends.torch.upscaler_ops import exposure_of
from relume.training.upscaling.clips import GAME, Clip, floats


class Take(NamedTuple):
    """Float32, with T frames first. Pictures are [T, side, side, channels]."""

    colour: Array
    target: Array
    motion: Array
    depth: Array
    jitter: Array  # [T, 2]
    exposure: Array  # [T]
    height: Array  # [T], of the screen that it is imagined on
    reset: Array  # [T]


def _order(rng: Generator, count: int, most: int) -> Array:
    """Frame numbers. Turning round at a clip's ends makes takes that outlast it."""
    if count == 1:
        return np.zeros(min(most, int(rng.integers(2, 20))) if rng.random() < 0.015 else 1, int)
    length = min(most, rng.choice([int(rng.integers(2, 8)), count, most], p=[0.15, 0.35, 0.5]))
    cycle = np.r_[0:count, count - 2 : 0 : -1]
    start = rng.choice([0, count - 1, int(rng.integers(len(cycle)))])
    return cycle[(start + np.arange(length)) % len(cycle)]


def _onward(motion: Array, frame: int) -> Array:
    """The motion to the next frame: that frame's own, reversed, unless it hides the pixel."""
    own, later = (motion[i].astype(np.float32) for i in (max(frame, 1), frame + 1))
    there = np.moveaxis(np.indices(own.shape[:2], np.float32)[::-1], 0, 2) - own
    found = cv2.remap(
        later, there[..., 0], there[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    near = np.abs(found - own).sum(-1) < 0.3 + 0.3 * np.abs(own).sum(-1)
    return -np.where(near[..., None], found, own)


def _motion(rng: Generator, clip: Clip, order: Array) -> Array:
    """Now and then it is missing, or as far off as a poor estimate."""
    stored, flaw, (height, width) = clip.motion, rng.random(), clip.colour.shape[1:3]
    motion = np.zeros((len(order), height, width, 2), np.float32)
    if stored is None or flaw < 0.05:
        return motion
    for index, frame in enumerate(order):
        backward = index and order[index - 1] > frame
        motion[index] = _onward(stored, frame) if backward else stored[frame]
        if flaw > 0.94:
            error = rng.normal(0, 6 * (1 - flaw), (5, 5, 2)).astype(np.float32)
            motion[index] += cv2.resize(error, (width, height))
    return motion


def _origins(rng: Generator, clip: Clip, side: int) -> Array:
    """[frames, 2] corners (x, y) on whole target pixels. Most crops follow the picture."""
    count, height, width = clip.colour.shape[:3]
    unit = Fraction(clip.target.shape[2], width).denominator
    room, speed = (np.array([width, height]) - side) // unit, np.zeros(2, int)
    if clip.motion is not None and count > 1 and rng.random() < 0.8:
        drift = -np.median(clip.motion[1:, ::8, ::8].astype(np.float32), (0, 1, 2)) / unit
        speed = np.clip(drift.round(), -(room // (count - 1)), room // (count - 1)).astype(int)
    path = np.arange(count)[:, None] * speed
    return unit * (path - path.min(0) + rng.integers(room - np.ptp(path, axis=0) + 1))


def _crop(pictures: Array, order: Array, corners: Array, side: int) -> Array:
    places = zip(order, corners, strict=True)
    return np.stack([pictures[i, y : y + side, x : x + side] for i, (x, y) in places])


def _turned(rng: Generator, take: Take) -> Take:
    pictures, sign = list(take[:4]), rng.choice([-1, 1], 2)
    pictures = [picture[:, :: sign[1], :: sign[0]] for picture in pictures]
    pictures[2], jitter = pictures[2] * sign.astype(np.float32), take.jitter * sign.astype("f4")
    if rng.random() < 0.5:
        pictures = [picture.swapaxes(1, 2) for picture in pictures]
        pictures[2], jitter = pictures[2][..., ::-1], jitter[:, ::-1]
    return Take(*pictures, jitter, *take[5:])  # type: ignore[call-arg]


def cut_take(rng: Generator, clip: Clip, side: int, most: int, hdr: bool) -> Take:
    """Up to `most` frames. With `hdr`, a clip of 8 bits is taken to linear light."""
    order = _order(rng, len(clip.colour), most)
    corners, count, large = _origins(rng, clip, side)[order], len(order), round(side * clip.factor)
    colour = floats(_crop(clip.colour, order, corners, side))
    target = floats(_crop(clip.target, order, (corners * clip.factor).round().astype(int), large))
    motion = _crop(_motion(rng, clip, order), np.arange(count), corners, side)
    pan = np.diff(corners, axis=0, prepend=corners[:1]).astype(np.float32)
    motion += pan[:, None, None]
    depth, jitter = np.zeros((count, side, side, 1), np.float32), clip.jitter[order]
    if clip.depth is not None and rng.random() < 0.8:
        depth = _crop(clip.depth, order, corners, side).astype(np.float32)[..., None]
    if clip.kind == GAME and rng.random() < 0.1:  # as an offline renderer gives them
        colour = np.stack([cv2.resize(t, (side, side), None, 0, 0, cv2.INTER_AREA) for t in target])
        jitter = np.zeros_like(jitter)

    light = rng.uniform(0.6, 1, 3) if rng.random() < 0.5 else np.ones(3)
    fade = np.exp(np.arange(count) * rng.normal(0, 0.03) * (rng.random() < 0.1))
    gains = (light * fade[:, None] / fade.max()).astype(np.float32)[:, None, None]
    channels = rng.permutation(3) if clip.kind == GAME else np.arange(3)  # codecs tell them apart
    colour, target = (picture[..., channels] * gains for picture in (colour, target))
    if hdr and not clip.hdr:
        colour, target = colour**2.2, target**2.2
    # The rest of the screen may be lighter or darker than the crop, and it changes less.
    own = exposure_of(torch.from_numpy(colour).permute(0, 3, 1, 2), hdr).flatten().numpy()
    exposure = own.min() ** 0.8 * own**0.2 * (2 ** rng.uniform(-2, 2) if hdr else 1)
    height = np.full(count, np.exp(rng.uniform(np.log(64), np.log(1080))), np.float32)
    reset = np.arange(count) == 0
    take = Take(colour, target, motion, depth, jitter, exposure.astype(np.float32), height, reset)
    return _turned(rng, take)
