"""What a pixel format holds, and moving frames from one to another."""

import re
from dataclasses import dataclass
from fractions import Fraction

import av
import av.filter
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

# Matrices of ITU-T H.273, and FFmpeg's ranges.
RGB, BT709, UNSPECIFIED, BT601, YCGCO, BT2020 = 0, 1, 2, 6, 8, 9
LIMITED, FULL = 1, 2

# Each matrix's weights of red and blue in luma, and its name in FFmpeg's scaler.
MATRICES = {
    BT709: (0.2126, 0.0722, Colorspace.ITU709),
    4: (0.30, 0.11, Colorspace.FCC),
    5: (0.299, 0.114, Colorspace.ITU601),
    BT601: (0.299, 0.114, Colorspace.ITU601),
    7: (0.212, 0.087, Colorspace.SMPTE240M),
    BT2020: (0.2627, 0.0593, Colorspace.BT2020),
    10: (0.2627, 0.0593, Colorspace.BT2020),  # constant luminance: close, but for vivid colours
}
CHROMA_STEPS = {
    "444": (1, 1),
    "422": (2, 1),
    "440": (1, 2),
    "420": (2, 2),
    "411": (4, 1),
    "410": (4, 4),
}
_CAREFUL = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_CAREFUL |= Interpolation.FULL_CHR_H_INP | Interpolation.BITEXACT


@dataclass(frozen=True)
class Samples:
    """A pixel format, without its order in memory."""

    kind: str  # "rgb", "grey", or a key of CHROMA_STEPS
    depth: int
    alpha: bool

    @classmethod
    def of(cls, layout: av.VideoFormat) -> "Samples":
        components = layout.components
        alpha = any(component.is_alpha for component in components)
        if layout.is_rgb or layout.has_palette or layout.name.startswith("xyz"):
            kind = "rgb"
        elif len(components) < 3:
            kind = "grey"
        else:
            steps = 4 // layout.chroma_width(4), 4 // layout.chroma_height(4)
            kind = next(name for name, known in CHROMA_STEPS.items() if known == steps)
        bits = max(component.bits for component in components)
        bayer = layout.is_bayer and re.search(r"\d+", layout.name)
        return cls(kind, max(8, int(bayer[0]) if bayer else bits), alpha)

    @property
    def steps(self) -> tuple[int, int]:
        """Pixels to a chroma sample, across and down."""
        return CHROMA_STEPS.get(self.kind, (1, 1))

    @property
    def planar_format(self) -> str:
        """FFmpeg's name for these samples with one plane to a component."""
        a = "a" * self.alpha
        name = {"rgb": f"gbr{a}p", "grey": "gray"}.get(self.kind, f"yuv{a}{self.kind}p")
        return name if self.depth == 8 else f"{name}{self.depth}le"

    def __str__(self) -> str:
        return {"rgb": "RGB", "grey": "grey"}.get(self.kind, ":".join(self.kind))


@dataclass(frozen=True)
class Coding:
    """How numbers stand for colours."""

    matrix: int
    range: int


class Converter:
    def __init__(
        self, pixel_format: str, width: int, height: int, coding: Coding, *, sharp: bool = True
    ) -> None:
        """Unless it is `sharp`, no scaled sample lies beyond those around it."""
        self._method = _CAREFUL | (Interpolation.BICUBIC if sharp else Interpolation.BILINEAR)
        self._shape, self._coding = (width, height, pixel_format), coding
        self._scaler = VideoReformatter()

    def __call__(self, frame: av.VideoFrame, coding: Coding) -> av.VideoFrame:
        """`frame`, which is in `coding`, as wanted. It keeps its time and its side data."""
        wanted, matrix = self._coding, None
        if wanted.matrix != coding.matrix and wanted.matrix in MATRICES:
            matrix = MATRICES[wanted.matrix][2]
        # The scaler refuses a matrix that it does not know, even where it has no use for it.
        known = coding.matrix == RGB or (coding.matrix in MATRICES and coding.matrix != 10)
        frame.colorspace, frame.color_range = coding.matrix if known else BT2020, coding.range
        # It also takes grey to be in full range, whatever it is told.
        grey = len(frame.format.components) < 3 and not frame.format.has_palette
        result = self._scaler.reformat(
            frame,
            *self._shape,
            dst_colorspace=matrix,
            dst_color_range=FULL if grey else wanted.range,
            interpolation=self._method,
        )
        result.colorspace, result.color_range = wanted.matrix, wanted.range
        return result


def filter_graph(like: av.VideoFrame, name: str, arguments: str = "") -> av.filter.Graph:
    """One of FFmpeg's filters, for frames that are all like this one."""
    graph, tick = av.filter.Graph(), like.time_base or Fraction(1, 25)
    source = (
        f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:pixel_aspect=1/1:"
        f"time_base={tick.numerator}/{tick.denominator}:"
        f"colorspace={like.colorspace}:range={like.color_range}"
    )
    nodes = graph.add("buffer", source), graph.add(name, arguments), graph.add("buffersink")
    graph.link_nodes(*nodes).configure()
    return graph
