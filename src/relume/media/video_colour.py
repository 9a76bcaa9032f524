"""Between a video's stored samples and upright RGB."""

import logging

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from relume.arrays import Array
from relume.errors import RelumeError
from relume.media.orientation import Orientation

# Code points of ITU-T H.273, which FFmpeg uses too.
_RGB, _BT709, _UNSPECIFIED, _BT601 = 0, 1, 2, 6
_LIMITED, _FULL = 1, 2
_HDR_TRANSFERS = (16, 18)
_CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_CAREFUL |= Interpolation.FULL_CHR_H_INP
_log = logging.getLogger("relume")


def _guess_matrix(frame: av.VideoFrame) -> int:
    return _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601


def _is_rgb(layout: av.VideoFormat) -> bool:
    return layout.is_rgb or layout.has_palette


class Colour:
    """How one video stores its frames, read from the first, and how the output will."""

    def __init__(self, first: av.VideoFrame, encoder: av.Codec) -> None:
        if first.color_trc in _HDR_TRANSFERS:
            raise RelumeError("The video is HDR, which is not supported. Tone-map it to SDR first.")
        self.width, self.height = first.width, first.height
        self.transfer, self.primaries = first.color_trc, first.color_primaries
        self._depth = max(component.bits for component in first.format.components)
        self._rgb = "rgb24" if self._depth <= 8 else "rgb48le"
        self.pixel_format = self._output_format(first.format, encoder)
        self.matrix, self.range = first.colorspace, first.color_range or _LIMITED
        if _is_rgb(av.VideoFormat(self.pixel_format)):
            self.matrix, self.range = _RGB, _FULL
        elif _is_rgb(first.format):
            self.matrix, self.range = _guess_matrix(first), _LIMITED
        elif self.matrix in (_RGB, _UNSPECIFIED):
            self.matrix = _guess_matrix(first)
            name = "BT.709" if self.matrix == _BT709 else "BT.601"
            _log.warning("The video does not name its colour matrix; its size suggests %s.", name)
        if any(component.is_alpha for component in first.format.components):
            _log.warning("The video's transparency is left out.")
        if first.interlaced_frame:
            _log.warning("The video is interlaced, and its fields will mix. Deinterlace it first.")
        data = first.side_data.get("DISPLAYMATRIX")
        self.display = None if data is None else np.frombuffer(bytes(data), np.int32).tolist()
        self._turn = (
            Orientation.from_display_matrix(self.display) if self.display else Orientation()
        )
        self._unpacker, self._packer = VideoReformatter(), VideoReformatter()

    def _output_format(self, source: av.VideoFormat, encoder: av.Codec) -> str:
        offered = {layout.name for layout in encoder.video_formats or ()}
        if _is_rgb(source) and encoder.name == "ffv1":
            return "bgr0" if self._depth <= 8 else "gbrp16le"
        # Few players open 4:4:4, so it is used only if the source or its size calls for it.
        full_x, full_y = source.chroma_width(2) == 2, source.chroma_height(2) == 2
        chroma = "444" if full_x else "422" if full_y else "420"
        if _is_rgb(source) or len(source.components) < 3:
            chroma = "420"
        if (self.width % 2 or self.height % 2) and encoder.name in ("libx264", "libx265"):
            _log.warning("An odd size needs 4:4:4 colour, which some players cannot open.")
            chroma = "444"
        names = {8: f"yuv{chroma}p"} | {bits: f"yuv{chroma}p{bits}le" for bits in (10, 12, 16)}
        depths = [bits for bits, name in names.items() if name in offered]
        depth = next((bits for bits in depths if bits >= self._depth), depths[-1])
        if depth < self._depth:
            _log.warning(
                "This codec holds %d bits, not %d. ffv1 keeps them all.", depth, self._depth
            )
        return names[depth]

    def to_rgb(self, frame: av.VideoFrame) -> Array:
        if (frame.width, frame.height) != (self.width, self.height):
            raise RelumeError(
                f"The video changes size from {self.width}x{self.height} to "
                f"{frame.width}x{frame.height}. Split it there, or scale it to one size."
            )
        if not _is_rgb(frame.format) and frame.colorspace in (_RGB, _UNSPECIFIED):
            frame.colorspace = self.matrix
        rgb = self._unpacker.reformat(frame, format=self._rgb, interpolation=_CAREFUL)
        return self._turn.upright(rgb.to_ndarray())

    def from_rgb(self, pixels: Array) -> av.VideoFrame:
        frame = av.VideoFrame.from_ndarray(
            np.ascontiguousarray(self._turn.stored(pixels)), self._rgb
        )
        frame.colorspace = self.matrix  # the result inherits this, and is converted to match
        frame = self._packer.reformat(
            frame, format=self.pixel_format, dst_color_range=self.range, interpolation=_CAREFUL
        )
        frame.color_trc, frame.color_primaries = self.transfer, self.primaries
        return frame
