"""Enlarging an edit along the frame's edges. `frame/guided.py` is the reference.

`linears` is [h, w, 3, 4]: for each channel of the edit, its slopes by red, green and blue, and its
offset.
"""

import triton
import triton.language as tl

from relume.backends.triton.kernels.pixels import run_of_values


@triton.jit
def _inside(at, length, REPEATS: tl.constexpr):
    return (at + length) % length if REPEATS else tl.minimum(tl.maximum(at, 0), length - 1)


@triton.jit
def _rgb(picture, pixel, exists):
    at = picture + pixel.to(tl.int64) * 3
    return tl.load(at, exists, 0.0), tl.load(at + 1, exists, 0.0), tl.load(at + 2, exists, 0.0)


@triton.jit(do_not_specialize=["width", "height"])
def fit_edit(
    edit, small, linears, width, height, epsilon, shade_floor, glow_floor,
    REPEATS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    at, pixel, channel, exists = run_of_values(width * height, 3, RUN)
    x, y = pixel.to(tl.int32) % width, pixel.to(tl.int32) // width
    red, green, blue = _rgb(small, pixel, exists)
    own = tl.load(edit + at, exists, 0.0)
    zero = tl.full((RUN,), 0.0, tl.float32)
    r, g, b, e = zero, zero, zero, zero  # mean steps from the pixel's own values
    rr, rg, rb, gg, gb, bb, re, ge, be = zero, zero, zero, zero, zero, zero, zero, zero, zero
    for j in tl.static_range(3):
        for i in tl.static_range(3):
            if i != 1 or j != 1:
                other = _inside(y + (j - 1), height, REPEATS) * width
                other += _inside(x + (i - 1), width, REPEATS)
                dr, dg, db = _rgb(small, other, exists)
                dr, dg, db = dr - red, dg - green, db - blue
                de = tl.load(edit + other.to(tl.int64) * 3 + channel, exists, 0.0) - own
                w = (1 + i % 2) * (1 + j % 2) / 16
                r, g, b, e = r + w * dr, g + w * dg, b + w * db, e + w * de
                rr, rg, rb = rr + w * dr * dr, rg + w * dr * dg, rb + w * dr * db
                gg, gb, bb = gg + w * dg * dg, gb + w * dg * db, bb + w * db * db
                re, ge, be = re + w * dr * de, ge + w * dg * de, be + w * db * de
    floor = tl.where(own < 0.0, shade_floor, glow_floor)
    pull = epsilon * own / (tl.load(small + at, exists, 0.0) + floor)
    rr, gg, bb = rr - r * r + epsilon, gg - g * g + epsilon, bb - b * b + epsilon
    rg, rb, gb = rg - r * g, rb - r * b, gb - g * b
    re += tl.where(channel == 0, pull, 0.0) - r * e
    ge += tl.where(channel == 1, pull, 0.0) - g * e
    be += tl.where(channel == 2, pull, 0.0) - b * e
    gg, gb, ge = gg - rg / rr * rg, gb - rg / rr * rb, ge - rg / rr * re  # Gaussian elimination
    by_blue = (be - rb / rr * re - gb / gg * ge) / (bb - rb / rr * rb - gb / gg * gb)
    by_green = (ge - gb * by_blue) / gg
    by_red = (re - rg * by_green - rb * by_blue) / rr
    tl.store(linears + at * 4, by_red, exists)
    tl.store(linears + at * 4 + 1, by_green, exists)
    tl.store(linears + at * 4 + 2, by_blue, exists)
    tl.store(linears + at * 4 + 3, own - by_red * red - by_green * green - by_blue * blue, exists)


@triton.jit
def _tap(at, length, small):
    """The small pixel before a pixel of the frame, and the weights of it and of the next."""
    halves = (2 * at + 1) * small + length
    share = (halves % (2 * length)).to(tl.float32) / (2 * length)
    return halves // (2 * length) - 1, (1.0 - share, share)


@triton.jit(do_not_specialize=["width", "height", "small_width", "small_height"])
def evaluate_edit(
    linears, colour, out, width, height, small_width, small_height,
    REPEATS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    at, pixel, channel, exists = run_of_values(width * height, 3, RUN)
    x, across = _tap(pixel.to(tl.int32) % width, width, small_width)
    y, down = _tap(pixel.to(tl.int32) // width, height, small_height)
    red, green, blue = _rgb(colour, pixel, exists)
    total = tl.full((RUN,), 0.0, tl.float32)
    for j in tl.static_range(2):
        for i in tl.static_range(2):
            texel = _inside(y + j, small_height, REPEATS) * small_width
            texel += _inside(x + i, small_width, REPEATS)
            linear = linears + (texel.to(tl.int64) * 3 + channel) * 4
            value = tl.load(linear + 3, exists, 0.0) + tl.load(linear, exists, 0.0) * red
            value += tl.load(linear + 1, exists, 0.0) * green
            value += tl.load(linear + 2, exists, 0.0) * blue
            total += across[i] * down[j] * value
    tl.store(out + at, total, exists)
