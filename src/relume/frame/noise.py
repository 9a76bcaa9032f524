"""Gaussian noise from a hash of the field position and the frame counter."""

import math

from relume.frame.either import Picture, converted, is_tensor, library

_WORD = 0xFFFFFFFF  # PyTorch has no arithmetic on uint32, so there the low half of int64 stands in


def _permute(v: Picture) -> Picture:
    v = v & _WORD
    return (v ^ (v >> (4 + (v >> 28)))) * 0x108EF2D9 & _WORD


def integers(x: Picture, y: Picture, counter: int) -> list[Picture]:
    """Four integers in 1..2**24 for each position: four steps of one PCG generator."""
    x, y = (converted(axis, "int64" if is_tensor(axis) else "uint32") for axis in (x, y))
    seed = (counter * 0x9E3779B9 ^ 0x243F6A88) & _WORD
    state = _permute(x * 0x8DA6B343 ^ y * 0xD8163841 ^ seed)
    state ^= state >> 22
    draws = []
    for _ in range(4):
        state = (state * 0x2C9277B5 + 0xAC564B05) & _WORD
        z = _permute(state)
        draws.append(((z >> 8) ^ (z >> 30)) + 1)
    return draws


def gaussians(x: Picture, y: Picture, counter: int) -> Picture:
    """Three float16 values for each position, by the Box-Muller transform."""
    xp, turn = library(x), 2 * math.pi
    u1, u2, u3, u4 = (converted(draw, "float32") * 2**-24 for draw in integers(x, y, counter))
    first, second = xp.sqrt(-2 * xp.log(u1)), xp.sqrt(-2 * xp.log(u3))
    values = first * xp.cos(turn * u2), first * xp.sin(turn * u2), second * xp.cos(turn * u4)
    return converted(xp.stack(values, -1), "float16")
