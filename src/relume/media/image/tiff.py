"""TIFF: every page, with its tags and any channels beyond colour and alpha."""

import io
import logging
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image, TiffImagePlugin

from relume import resample
from relume.arrays import Array
from relume.errors import RelumeError
from relume.media.colour import space as spaces
from relume.media.image import DecodedImage, Metadata, ReadRequest, exif, from_samples, pillow
from relume.media.pixels import Orientation, to_half

_DESCRIPTION, _ORIENTATION, _XMP, _ICC, _DNG = 270, 274, 700, 34675, 50706
_EXIF, _GPS, _INTEROPERABILITY = 34665, 34853, 40965
_IN_EXIF = (271, 272, 305, 306, 315, 33432)  # make, model, software, date, artist, copyright
# Tags about how the pixels are stored, which the writer sets afresh, or which hold offsets.
_STORAGE = {
    *range(254, 267), 273, 277, 278, 279, 280, 281, 282, 283, 284, 288, 289, 292, 293, 296, 317,
    320, *range(322, 342), 347, 400, *range(512, 533), 32995, 32996, 32997, 32998, 50674,
}  # fmt: skip
_MODELLED = {_DESCRIPTION, _ORIENTATION, _XMP, _ICC, _EXIF, _GPS, _INTEROPERABILITY}
_LAYERS = 37724
_GEOREFERENCE = (33550, 33922, 34264, 50844)  # from pixels to places on a map
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED, _STRAIGHT = 1, 2
_LOSSLESS = {1: None, 5: "lzw", 32773: "packbits", 50000: "zstd"}
_log = logging.getLogger("relume")
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its faults are raised as well


@dataclass(frozen=True)
class _Own:
    tags: list[tuple[int, int, int, Any, bool]]
    compression: str | None
    extra: Array  # upright [H, W, N]


def _exif(file: BinaryIO, page: Any) -> bytes | None:
    """The tags that other formats keep in their EXIF data."""
    if not any(code in page.tags for code in (*_IN_EXIF, _EXIF, _GPS)):
        return None
    found, kept = Image.Exif(), Image.Exif()
    file.seek(0)
    found.bigtiff, found.endian = page.parent.is_bigtiff, page.parent.byteorder
    found.load_from_fp(file, page.offset)
    kept.update({code: found[code] for code in _IN_EXIF if code in found})
    for code, tags in _directories(found).items():
        kept[code] = tags
    return exif.bare(kept.tobytes())


def _directories(tags: Image.Exif) -> dict[int, dict[int, Any]]:
    found = {code: dict(tags.get_ifd(code)) for code in (_EXIF, _GPS) if code in tags}
    if _INTEROPERABILITY in found.get(_EXIF, ()):
        found[_EXIF][_INTEROPERABILITY] = tags.get_ifd(_INTEROPERABILITY)
    return found


def _raw(file: BinaryIO, tag: Any) -> bytes:
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


def _copy(file: BinaryIO, tag: Any) -> tuple[int, int, int, Any, bool]:
    """A tag as the writer takes it, whose bytes are little-endian."""
    if tag.dataformat[0] == "2":  # tifffile would count each half of a fraction
        return tag.code, int(tag.dtype), tag.count, tuple(np.ravel(tag.value).tolist()), False
    data, unit = _raw(file, tag), tag.dataformat[-1]
    if unit not in "sBb":
        data = np.frombuffer(data, tag.parent.byteorder + unit).astype("<" + unit).tobytes()
    return tag.code, int(tag.dtype), tag.count, data, False


def _samples(page: Any, request: ReadRequest) -> tuple[Array, int]:
    """[H, W, N] with grey or RGB first, and the bits in use."""
    kind, bits = int(page.photometric), page.bitspersample
    known = kind in (_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK) or (
        kind == _YCBCR and page.compression in (6, 7)
    )
    dtype = page.dtype
    if not known or dtype is None or page.imagedepth > 1 or dtype.char not in "?BHefd":
        raise RelumeError(
            f"{request.path} is a TIFF of {getattr(page.photometric, 'name', kind)} colour in "
            f"{dtype}. Export it as RGB or grey, with 8 or 16 bits or as floats."
        )
    if page.samplesperpixel > 64:
        raise ValueError(f"it claims {page.samplesperpixel} channels")
    separate = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, channels]
    samples = np.concatenate(list(separate), axis=2) if len(separate) > 1 else separate[0]
    samples = samples.view(np.uint8) if dtype.char == "?" else samples
    bits = 8 if isinstance(bits, tuple) else bits
    if kind == _PALETTE:
        colours = (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).T
        return np.dstack([colours.astype(np.uint8)[samples[..., 0]], samples[..., 1:]]), 8
    if kind == _WHITE_IS_ZERO:
        samples[..., 0] = (1 if dtype.kind == "f" else 2**bits - 1) - samples[..., 0]
    return samples, bits


def _image(file: BinaryIO, page: Any, request: ReadRequest, **fields: Any) -> DecodedImage:
    request.admit(page.imagewidth, page.imagelength)
    tags = page.tags
    icc, xmp, comment = (
        _raw(file, tags[code]) if code in tags else None for code in (_ICC, _XMP, _DESCRIPTION)
    )
    samples, bits = _samples(page, request)
    if page.photometric == _CMYK:
        _log.warning("%s is CMYK; the output is sRGB.", request.path)
        samples, icc = np.dstack([spaces.from_cmyk(samples[..., :4], icc), samples[..., 4:]]), None
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _GREY) else 3
    first_extra = (*page.extrasamples, _STRAIGHT)[0]
    shown = colours + (samples.shape[2] > colours and first_extra in (_PREMULTIPLIED, _STRAIGHT))
    turn = Orientation.from_exif(tags.valueof(_ORIENTATION))
    others = [t for t in tags if t.code not in {*_STORAGE, *_MODELLED, _LAYERS} and t.dtype < 13]
    extra = turn.upright(samples[..., shown:].copy())
    names = [f"the {tag.name} tag" for tag in others if tag.code not in _IN_EXIF]
    if _LAYERS in tags:
        fields["lost"] += ("Photoshop's layers",)
    if bits == 64:
        fields["lost"] += ("half of each 64-bit float",)
    x, y = ((top / bottom if bottom else 0) for top, bottom in _resolution(page))
    return from_samples(
        samples[..., :shown],
        bits=bits,
        premultiplied=shown > colours and first_extra == _PREMULTIPLIED,
        lossy=page.compression in (6, 7),
        space=request.space(icc, samples),
        orientation=turn,
        metadata=Metadata(
            exif=_exif(file, page),
            xmp=xmp,
            comment=comment and comment.rstrip(b"\0"),
            **pillow.density(x, y, {2: 1.0, 3: 2.54}.get(page.resolutionunit)),
        ),
        own=_Own([_copy(file, t) for t in others], _LOSSLESS.get(page.compression, "zlib"), extra),
        own_names=(*names, "the extra channels") if extra.size else tuple(names),
        **fields,
    )


def _resolution(page: Any) -> list[tuple[int, int]]:
    return [page.tags.valueof(code, (0, 0))[:2] for code in (282, 283)]


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    is_canon_raw = file.read(10)[8:] == b"CR"
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        if is_canon_raw or _DNG in first.tags or (first.is_reduced and first.subifds):
            raise RelumeError(f"{request.path} is a camera's raw file. Develop it to TIFF first.")
        pages = [i for i, page in enumerate(tiff.pages) if i == 0 or not page.is_reduced]
        smaller = len(pages) < len(tiff.pages) or bool(first.subifds)
        lost = ("the smaller copies of the picture",) if smaller else ()
        for index in pages:
            yield _image(file, tiff.pages[index], request, count=len(pages), lost=lost)


def enlarged(image: DecodedImage, factor: float) -> DecodedImage:
    own = image.own
    tags = [tag for tag in own.tags if tag[0] not in _GEOREFERENCE]
    lost = image.lost
    if len(tags) < len(own.tags):
        lost += ("the georeference, which holds only for the old size",)
    own = replace(own, tags=tags, extra=resample.nearest(own.extra, image.size))
    return replace(image, own=own, lost=lost)


def _write_page(tiff: Any, image: DecodedImage) -> dict[int, dict[int, Any]]:
    """Returns the EXIF directories, for each of which a tag one number lower holds a place."""
    samples, metadata, own = image.samples(), image.metadata, image.own
    floats, kinds = samples.dtype.kind == "f", []
    samples = to_half(samples) if floats and image.bits == 16 else samples
    if image.has_alpha:
        kinds.append(_PREMULTIPLIED if image.premultiplied else _STRAIGHT)
    if own and own.extra.size:
        samples = np.dstack([samples, image.orientation.stored(own.extra).astype(samples.dtype)])
        kinds += [0] * own.extra.shape[2]
    found = Image.Exif()
    found.load(metadata.exif or b"")
    directories = _directories(found)
    texts = [(code, found[code]) for code in _IN_EXIF if isinstance(found.get(code), str)]
    tags = list(own.tags) if own else [(c, 2, 0, t.encode("latin-1"), False) for c, t in texts]
    tags += [(code - 1, 4, 1, 0, False) for code in directories]
    tags.append((_ORIENTATION, 3, 1, exif.code(image.orientation), False))
    if metadata.xmp:
        tags.append((_XMP, 1, len(metadata.xmp), metadata.xmp, False))
    software = next((tag[3].rstrip(b"\0") for tag in tags if tag[0] == 305), False)
    compression = own.compression if own else "zlib"
    tiff.write(
        samples[..., 0] if samples.shape[2] == 1 else samples,
        photometric="minisblack" if image.grey else "rgb",
        planarconfig="contig" if samples.shape[2] > 1 else None,
        extrasamples=kinds,
        compression=compression,
        predictor=compression in ("zlib", "lzw", "zstd") and not floats,
        iccprofile=image.space.icc,
        description=metadata.comment,
        software=software,
        resolution=metadata.dpi or pillow.ratio(metadata.aspect)[::-1],
        resolutionunit="inch" if metadata.dpi else "none",
        metadata=None,
        extratags=[tag for tag in tags if tag[0] != 305],
    )
    return directories


def _add_directories(file: BinaryIO, pages: list[dict[int, dict[int, Any]]]) -> None:
    """tifffile writes no EXIF directories, so Pillow makes them and they go at the end."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        places = [
            (tiff.pages[index].aspage().tags[code - 1].offset, code, tags)
            for index, directories in enumerate(pages)
            for code, tags in directories.items()
        ]
    for place, code, tags in places:
        directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II", group=code)
        if code == _EXIF:  # Pillow would take what EXIF calls undefined for numbers
            directory.tagtype |= {tag: 7 for tag, value in tags.items() if isinstance(value, bytes)}
        directory.update(tags)
        end = file.seek(0, io.SEEK_END)
        start = end + file.write(bytes(end % 2))
        file.write(directory.tobytes(start))
        file.seek(place)
        file.write(struct.pack("<HHII", code, 4, 1, start))


def write_frames(file: BinaryIO, images: Iterable[DecodedImage], quality: int | None) -> None:
    with tifffile.TiffWriter(file, byteorder="<") as tiff:
        pages = [_write_page(tiff, image) for image in images]
    _add_directories(file, pages)


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    write_frames(file, [image], quality)
