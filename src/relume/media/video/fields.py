"""Deinterlacing: each field becomes a frame, so that motion stays as smooth as it was."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import av
import av.filter

from relume.errors import RelumeError
from relume.media.video.decoder import Frame
from relume.media.video.pixel_formats import Converter, filter_graph
from relume.media.video.traits import BOTTOM_FIRST, PROGRESSIVE, Traits

_SMALLEST = 16  # the filter needs 3x4 samples in every plane


def as_fields(traits: Traits) -> Traits:
    """Those of the frames that `deinterlaced` gives."""
    if min(traits.width, traits.height) < _SMALLEST:
        raise RelumeError(
            f"A {traits.width}x{traits.height} video is too small to deinterlace. "
            "Leave out --deinterlace."
        )
    return replace(
        traits, field_order=PROGRESSIVE, rate=traits.rate * 2, time_base=traits.time_base / 2
    )


def deinterlaced(items: Iterator[Frame], traits: Traits) -> Iterator[Frame]:
    planar = traits.samples.planar_format
    convert = Converter(planar, traits.width, traits.height, traits.coding)
    graph: av.filter.Graph | None = None
    due: deque[tuple[int, int, bool]] = deque()  # each field's time, duration and `follows`

    def filtered(graph: av.filter.Graph, picture: av.VideoFrame | None) -> Iterator[Frame]:
        graph.vpush(picture)
        while due:
            try:
                field = graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                return
            field.pts, field.duration, follows = due.popleft()
            field.time_base = traits.time_base / 2
            yield Frame(field, follows)

    last = None
    for item in items:
        picture = convert(item.picture, traits.coding)
        if graph is None:
            # A frame that is flagged as interlaced also says which field is first.
            bottom_first = traits.field_order == BOTTOM_FIRST
            parity = "auto" if picture.interlaced_frame else "bff" if bottom_first else "tff"
            graph = filter_graph(picture, "bwdif", f"mode=send_field:parity={parity}:deint=all")
        time = 2 * (picture.pts or 0)
        if last is not None:  # the second field lies midway to the next frame, which is now known
            half = (time - last) // 2
            due[-2], due[-1] = (last, half, due[-2][2]), (last + half, half, True)
        half, last = picture.duration, time
        due += (time, half, item.follows), (time + half, half, True)
        yield from filtered(graph, picture)
    if graph:
        yield from filtered(graph, None)
