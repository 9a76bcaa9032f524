"""Gaussian noise from a hash of the field position and the frame counter."""

import numpy as np

from relume.arrays import Array


def _permute(v: Array) -> Array:
    return (v ^ (v >> (4 + (v >> 28)))) * 0x108EF2D9


def integers(x: Array, y: Array, counter: int) -> list[Array]:
    """Four integers in 1..2**24 for each position: four steps of one PCG generator."""
    seed = (counter * 0x9E3779B9 ^ 0x243F6A88) & 0xFFFFFFFF
    state = _permute(x.astype(np.uint32) * 0x8DA6B343 ^ y.astype(np.uint32) * 0xD8163841 ^ seed)
    state ^= state >> 22
    draws = []
    for _ in range(4):
        state = state * 0x2C9277B5 + 0xAC564B05
        z = _permute(state)
        draws.append(((z >> 8) ^ (z >> 30)) + 1)
    return draws


def gaussians(x: Array, y: Array, counter: int) -> Array:
    """Three float16 values for each position, by the Box-Muller transform."""
    u1, u2, u3, u4 = (draw.astype(np.float32) * 2**-24 for draw in integers(x, y, counter))
    first, second = np.sqrt(-2 * np.log(u1)), np.sqrt(-2 * np.log(u3))
    turn = 2 * np.pi
    values = first * np.cos(turn * u2), first * np.sin(turn * u2), second * np.cos(turn * u4)
    return np.stack(values, -1).astype(np.float16)
