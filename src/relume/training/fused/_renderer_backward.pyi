from relume.arrays import Array

def run(
    set: str,
    x: Array,
    result: Array,
    parameters: list[Array],
    shift_x: int,
    shift_y: int,
    part: int,
    parts: int,
    upstream: Array | None,
    transposed: list[Array],
    gradients: list[Array],
) -> None: ...
