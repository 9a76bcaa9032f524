"""The per-pixel work around the network. `frame/reference.py` is the reference.

Programs take runs of values, not of pixels, so that neighbouring threads touch neighbouring bytes.
"""

import triton
import triton.language as tl


@triton.jit
def run_of_values(count, CHANNELS: tl.constexpr, RUN: tl.constexpr):
    """This program's values, the pixel and channel of each, and which of them exist."""
    first = tl.program_id(0).to(tl.int64) * RUN
    rest = (first % CHANNELS).to(tl.int32) + tl.arange(0, RUN)
    pixel = first // CHANNELS + rest // CHANNELS
    return first + tl.arange(0, RUN), pixel, rest % CHANNELS, pixel < count


@triton.jit(do_not_specialize=["count"])
def to_colour(frame, colour, count, CHANNELS: tl.constexpr, WHITE: tl.constexpr, RUN: tl.constexpr):
    at, pixel, channel, inside = run_of_values(count, 3, RUN)
    value = tl.load(frame + pixel * CHANNELS + channel, inside, 0).to(tl.float32)
    value = tl.div_rn(value, tl.full((RUN,), WHITE, tl.float32))
    tl.store(colour + at, tl.where(value > 0.0, tl.minimum(value, 1.0), 0.0), inside)  # NaN is 0


@triton.jit
def _catmull_rom(position, step):
    """The pixel before where a step leads, and the weights of the four around that place."""
    step = tl.clamp(step, -1048576.0, 1048576.0)
    whole = tl.floor(step)
    f = step - whole
    alpha = f * (f * (1.0 - 0.5 * f) - 0.5)
    beta = 1.0 + f * f * (1.5 * f - 2.5)
    delta = f * f * (0.5 * f - 0.5)
    return position + whole.to(tl.int32), (alpha, beta, 1.0 - alpha - beta - delta, delta)


@triton.jit(do_not_specialize=["width", "height"])
def reproject(history, motion, out, width, height, RUN: tl.constexpr):
    """The five bilinear taps are the 4x4 texels of a Catmull-Rom filter without the corners."""
    at, pixel, channel, inside = run_of_values(width * height, 3, RUN)
    number = pixel.to(tl.int32)
    x, across = _catmull_rom(number % width, tl.load(motion + pixel * 2, inside, 0.0))
    y, down = _catmull_rom(number // width, tl.load(motion + pixel * 2 + 1, inside, 0.0))
    total = tl.full((RUN,), 0.0, tl.float32)
    for j in tl.static_range(4):
        row = tl.minimum(tl.maximum(y + (j - 1), 0), height - 1) * width
        for i in tl.static_range(4):
            if i % 3 != 0 or j % 3 != 0:
                texel = row + tl.minimum(tl.maximum(x + (i - 1), 0), width - 1)
                total += across[i] * down[j] * tl.load(history + texel.to(tl.int64) * 3 + channel)
    corners = (across[0] + across[3]) * (down[0] + down[3])
    tl.store(out + at, total / (1.0 - corners), inside)


@triton.jit(do_not_specialize=["width", "height", "field_width"])
def blend_history(
    colour, head, history, confidence, neural, width, height, field_width, blend_scale,
    RUN: tl.constexpr,
):  # fmt: skip
    """`history` and `confidence` may be None, and `neural` may be `history`."""
    at, pixel, channel, inside = run_of_values(width * height, 3, RUN)
    values = head + (pixel + pixel.to(tl.int32) // width * (field_width - width)) * 4
    residual = tl.load(values + channel, inside, 0.0).to(tl.float32)
    picture = tl.clamp(tl.load(colour + at, inside, 0.0) + residual * 0.25, 0.0, 1.0)
    if history is not None:
        logit = tl.clamp(tl.load(values + 3, inside, 0.0).to(tl.float32), -80.0, 80.0)
        weight = tl.minimum(blend_scale / (1.0 + tl.exp(-logit)), 1.0)
        if confidence is not None:
            weight *= tl.load(confidence + pixel, inside, 0.0)
        picture += weight * (tl.load(history + at, inside, 0.0) - picture)
    tl.store(neural + at, picture, inside)


@triton.jit(do_not_specialize=["count"])
def apply_edit(
    frame, colour, neural, mask, out, count, intensity,
    CHANNELS: tl.constexpr, WHITE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """`mask` may be None."""
    at, pixel, channel, inside = run_of_values(count, CHANNELS, RUN)
    is_colour = inside & (channel < 3)
    before = tl.load(colour + pixel * 3 + channel, is_colour, 0.0)
    edit = (tl.load(neural + pixel * 3 + channel, is_colour, 0.0) - before) * intensity
    if mask is not None:
        edit *= tl.load(mask + pixel * 3, is_colour, 0.0)
    after, given = tl.clamp(before + edit, 0.0, 1.0), tl.load(frame + at, inside, 0)
    if WHITE == 1:  # noqa: SIM108
        result = given + (after - before)
    else:
        result = (after * WHITE + 0.5).to(given.dtype)
    tl.store(out + at, tl.where(is_colour, result, given), inside)
