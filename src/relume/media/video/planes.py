"""Between the planes that a video stores and RGB.

The edit is added to the source's own samples, so what the network leaves alone keeps its value,
and subsampled colour is never resampled.
"""

import zlib

import av
import cv2
import numpy as np

from relume.arrays import Array
from relume.media.video.stream_info import (
    FULL,
    MATRICES,
    RGB,
    YCGCO,
    Coding,
    Converter,
    Samples,
    StreamInfo,
    filter_graph,
)


def _to_codes(samples: Samples, coding: Coding) -> tuple[Array, Array]:
    """The matrix and offsets from RGB in 0..1 to the first three planes, as in ITU-T H.273."""
    top, scale = 2**samples.depth - 1, 2 ** (samples.depth - 8)
    if coding.matrix == RGB:
        return np.eye(3)[[1, 2, 0]] * top, np.zeros(3)
    if coding.matrix == YCGCO:
        rows = np.array([[0.25, 0.5, 0.25], [-0.25, 0.5, -0.25], [0.5, 0, -0.5]])
    else:
        red, blue, _ = MATRICES[coding.matrix]
        luma = np.array([red, 1 - red - blue, blue])
        differences = (np.eye(3)[[2, 0]] - luma) / [[2 - 2 * blue], [2 - 2 * red]]
        rows = np.vstack([luma, differences])
    if coding.range == FULL:
        return rows * top, np.array([0, 128, 128]) * scale
    return rows * [[219], [224], [224]] * scale, np.array([16, 128, 128]) * scale


def _warp(plane: Array, scale: Array, shift: Array, size: tuple[int, int]) -> Array:
    """Position p of the result is read at `scale * p + shift`."""
    matrix = np.column_stack([np.diag(scale), shift])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


class Planes:
    """For frames that are read as `source` says and written as `output` says.

    RGB is [H, W, 3 or 4] as stored, not upright: uint8 for 8-bit SDR, else float32 near 0..1.
    """

    def __init__(self, source: StreamInfo, output: StreamInfo) -> None:
        self._source, self._output, samples = source, output, output.samples
        # The scaler misses white when it narrows the range, so it only moves the samples.
        self._narrows = source.samples.kind != "rgb" and source.coding != output.coding
        self._coding = output.coding if self._narrows else source.coding
        self._convert = Converter(samples.planar_format, source.width, source.height, output.coding)
        self._bytes = samples.depth == 8 and not source.is_hdr
        self._top, self._white = 2**samples.depth - 1, 255 if self._bytes else 1
        matrix, self._black = _to_codes(samples, output.coding)
        self._matrix = matrix / self._white
        inverse = np.linalg.inv(self._matrix)
        self._inverse = np.column_stack([inverse, -inverse @ self._black])
        if samples.kind == "grey":
            self._inverse = np.column_stack([inverse[:, 0], -inverse[:, 0] * self._black[0]])
        # Where a chroma sample lies among its pixels, from the first of them.
        location, self._steps = output.chroma_location or "left", np.array(samples.steps)
        centred = ["left" not in location, "top" not in location]
        self._siting = (self._steps - 1) / 2 * centred

    def stored(self, frame: av.VideoFrame) -> av.VideoFrame:
        """A source frame in the output's format, free to be edited."""
        frame = self._convert(frame, self._coding)
        if any(plane.line_size < 0 for plane in frame.planes):  # stored bottom row first
            graph = filter_graph(frame, "copy")
            graph.vpush(frame)
            frame = graph.vpull()
        frame.make_writable()
        if self._narrows:
            self._narrow(frame)
        return frame

    def _narrow(self, frame: av.VideoFrame) -> None:
        """From full range to limited. More bits were added as zeros, except to grey."""
        source, depth = self._source.samples, self._output.samples.depth
        added = 0 if source.kind == "grey" else max(0, depth - source.depth)
        gain = 2 ** (depth - 8) / (self._top >> added << added)
        luma, *chroma = self._views(frame)[:3]
        luma[:] = np.rint(luma * np.float32(219 * gain) + self._black[0])
        for plane in chroma:
            plane[:] = np.rint((plane - self._black[1]) * (224 * gain) + self._black[1])

    def _views(self, frame: av.VideoFrame) -> list[Array]:
        dtype = np.uint8 if self._output.samples.depth == 8 else np.dtype("<u2")
        return [
            np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        ]

    def checksum(self, frame: av.VideoFrame) -> int:
        """Of a frame from `stored`: its samples and its time."""
        total = zlib.crc32(str(frame.pts).encode())
        for plane in self._views(frame):
            total = zlib.crc32(np.ascontiguousarray(plane).data, total)
        return total

    def to_rgb(self, frame: av.VideoFrame) -> Array:
        planes = self._views(frame)
        if not self._bytes:
            planes = [plane.astype(np.float32) for plane in planes]
        if self._steps.max() > 1:
            place = 1 / self._steps, -self._siting / self._steps, (frame.width, frame.height)
            planes[1:3] = [_warp(plane, *place) for plane in planes[1:3]]
        rgb = cv2.transform(cv2.merge(planes[:3]), self._inverse)
        if not self._output.samples.alpha:
            return rgb
        return np.dstack([rgb, planes[3] if self._bytes else planes[3] / np.float32(self._top)])

    def _subsampled(self, rgb: Array, size: tuple[int, int]) -> Array:
        steps = self._steps
        if steps.max() == 1:
            return rgb
        right, below = (steps * size - rgb.shape[1::-1]).tolist()
        if right or below:
            rgb = cv2.copyMakeBorder(rgb, 0, below, 0, right, cv2.BORDER_REPLICATE)
        # For steps of two these are the same mean, and the first is three times as fast.
        method = cv2.INTER_LINEAR if steps.max() == 2 else cv2.INTER_AREA
        means = cv2.resize(rgb, size, interpolation=method)
        shift = (self._siting - (steps - 1) / 2) / steps
        return _warp(means, np.ones(2), shift, size) if shift.any() else means

    def _add(self, planes: list[Array], change: Array) -> None:
        change = np.ascontiguousarray(change[..., :3])
        changes = [cv2.transform(change, self._matrix[:1])]
        if self._source.samples.kind != "grey":
            colour = self._subsampled(change, (planes[1].shape[1], planes[1].shape[0]))
            changes += [cv2.transform(colour, row[None]) for row in self._matrix[1:]]
        depth = cv2.CV_8U if planes[0].itemsize == 1 else cv2.CV_16U
        for plane, step in zip(planes, changes, strict=False):
            np.minimum(cv2.add(plane, step, dtype=depth), self._top, out=plane)

    def edit(self, frame: av.VideoFrame, before: Array, after: Array) -> av.VideoFrame:
        """Add to `frame`, in place, what turned its RGB from `before` into `after`."""
        self._add(self._views(frame), np.subtract(after, before, dtype=np.float32, order="C"))
        return frame

    def _like(self, like: av.VideoFrame, rgb: Array) -> av.VideoFrame:
        """Of the output's size, with the alpha of `rgb`."""
        output = self._output
        if like.interlaced_frame and not output.interlaced:
            graph = filter_graph(like, "setfield", "prog")
            graph.vpush(like)
            like = graph.vpull()
        # Scaling keeps what cannot be set, such as the flags of the fields.
        scale = Converter(like.format.name, output.width, output.height, output.coding, sharp=False)
        frame = scale(like, output.coding)
        frame.make_writable()
        if output.samples.alpha:
            self._views(frame)[3][:] = np.rint(rgb[..., 3] * (self._top / self._white))
        return frame

    def new_frame(self, rgb: Array, like: av.VideoFrame) -> av.VideoFrame:
        """Of the output's size, at the time of `like`."""
        frame = self._like(like, rgb)
        planes = self._views(frame)
        for plane, black in zip(planes, self._black, strict=False):
            plane[:] = black
        self._add(planes, rgb.astype(np.float32))
        return frame

    def enlarged(self, frame: av.VideoFrame, rgb: Array) -> av.VideoFrame:
        """`frame` at the size of `rgb`, showing that. What lies beyond black and white stays."""
        frame = self._like(frame, rgb)
        return self.edit(frame, self.to_rgb(frame).clip(0, self._white), rgb)
