"""The bounds of what Relume takes."""

from relume.errors import RelumeError

MAX_THREADS = 1024
SEEDS = 2**32  # the noise counter wraps here
MAX_SIDE = 16_384
MAX_PIXELS = 16_384 * 8192  # global attention's time grows with the square of this


def check_size(subject: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise RelumeError(
            f"{subject} is {width}x{height}, and the limit is {MAX_PIXELS:,} pixels with at most "
            f"{MAX_SIDE:,} on a side. Scale it down or cut it into parts."
        )
