"""PNG and animated PNG. Metadata is carried over chunk by chunk."""

import io
import itertools
import logging
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import BinaryIO

from PIL import PngImagePlugin

from relume.arrays import Array
from relume.media import colour
from relume.media.colour import space as spaces
from relume.media.colour.space import ColourSpace
from relume.media.image import DecodedImage, Metadata, ReadRequest, exif, from_samples, pillow
from relume.media.image.formats import PNG

Chunk = tuple[bytes, bytes]  # its type and its content

SIGNATURE = PNG.signatures[0]
_COLOUR = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI"}
_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
_HINTS = {b"sBIT", b"hIST", b"sPLT", b"iDOT"}  # about pixels or bytes that will have changed
_TEXT = {b"tEXt", b"zTXt", b"iTXt"}
_XMP, _COMMENT = b"XML:com.adobe.xmp", b"Comment"
_INCH = 0.0254
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # libpng's advice to programmers


def _chunks(file: BinaryIO, skipped: Iterable[bytes] = ()) -> Iterator[Chunk]:
    file.seek(len(SIGNATURE))
    kind = b""
    while kind != b"IEND":
        length, kind = struct.unpack(">I4s", file.read(8))
        content = file.read(length)
        if file.read(4) != struct.pack(">I", zlib.crc32(content, zlib.crc32(kind))):
            raise ValueError(f"the checksum of its {kind.decode('latin-1')} chunk is wrong")
        if kind not in skipped:
            yield kind, content


def _put(file: BinaryIO, kind: bytes, content: bytes) -> None:
    check = struct.pack(">I", zlib.crc32(content, zlib.crc32(kind)))
    file.writelines([struct.pack(">I4s", len(content), kind), content, check])


def _space(
    request: ReadRequest, chunks: dict[bytes, bytes], icc: bytes | None, data: Array
) -> ColourSpace:
    """In the standard's order of precedence."""
    if b"cICP" in chunks:
        return replace(spaces.from_codes(*struct.unpack_from("BB", chunks[b"cICP"])), icc=icc)
    if chunks.get(b"iCCP", b"").startswith(b"ITUR_2100_PQ_FULL\0"):
        return spaces.from_codes(9, 16)
    if icc or b"sRGB" in chunks:
        return request.space(icc, data)
    space = ColourSpace()
    gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5
    if gamma and abs(gamma - 1 / 2.2) > 0.01:
        space = ColourSpace(colour.gamma(min(max(1 / gamma, 0.1), 10)))
    if any(chunks.get(b"cHRM", b"")):
        xy = [value / 1e5 for value in struct.unpack(">8I", chunks[b"cHRM"])]
        space = replace(space, primaries=spaces.known_primaries((*xy[2:], *xy[:2])))
    return space


def _metadata(pil_image: PngImagePlugin.PngImageFile, chunks: dict[bytes, bytes]) -> Metadata:
    text = {key: value.encode() for key, value in pil_image.info.items() if isinstance(value, str)}
    x, y, metres = struct.unpack(">IIB", chunks.get(b"pHYs", bytes(9)))
    levels = [min(v // 10_000, 65535) for v in struct.unpack(">II", chunks.get(b"cLLI", bytes(8)))]
    display = chunks.get(b"mDCV", b"")
    # ImageMagick writes EXIF as text: a name, a length and then hexadecimal.
    old_exif = b"".join(text.get("Raw profile type exif", b"").split()[2:]).decode()
    return Metadata(
        exif=exif.bare(chunks.get(b"eXIf") or bytes.fromhex(old_exif)),
        xmp=text.get(_XMP.decode()),
        comment=text.get(_COMMENT.decode()),
        mastering=display[4:12] + display[:4] + display[12:] or None,  # green comes first there
        light_level=(levels[0], levels[1]) if any(levels) else None,
        plays=int.from_bytes(chunks.get(b"acTL", b"\0\0\0\0\1")[4:]),
        **pillow.density(x, y, _INCH if metres else None),
    )


def _name(kind: bytes, content: bytes) -> str | None:
    """Of a chunk that other formats have no place for."""
    if kind in _TEXT:
        key = content.partition(b"\0")[0]
        crosses = key in (_XMP, _COMMENT, b"Raw profile type exif")
        return None if crosses else f"the text {key.decode('latin-1')!r}"
    return None if kind in {*_COLOUR, b"eXIf", b"pHYs"} else f"the {kind.decode('latin-1')} chunk"


def _background(header: bytes, chunks: dict[bytes, bytes]) -> bytes:
    """bKGD as the output needs it, which has no palette and at least 8 bits."""
    value, depth, kind = chunks[b"bKGD"], header[8], header[9]
    if kind == 3:
        return struct.pack(">3H", *chunks[b"PLTE"][3 * value[0] :][:3])
    if depth < 8:
        return struct.pack(">H", value[1] * 255 // (2**depth - 1))
    return value


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    request.admit(*struct.unpack_from(">II", file.read(24), 16))
    listed = list(_chunks(file, {b"IDAT", b"fdAT", b"fcTL"}))
    chunks = dict(listed)
    own, lost = [], []
    for kind, content in listed:
        if kind == b"bKGD":
            own.append((kind, _background(chunks[b"IHDR"], chunks)))
        elif kind in _COLOUR or kind == b"tIME" or kind[3:].islower():  # marked as safe to copy
            own.append((kind, content))
        elif kind not in _PIXELS | _HINTS:
            lost.append(f"the {kind.decode('latin-1')} chunk, which holds only for the old pixels")
    # Pillow files a PNG's text among its own findings, where a note called "dpi" would mislead
    # it. So the text is read from a file without the pixels, and then taken out of its way.
    notes = io.BytesIO(SIGNATURE)
    notes.seek(0, io.SEEK_END)
    for chunk in [listed[0], *(c for c in listed if c[0] in _TEXT), (b"IDAT", b"")]:
        _put(notes, *chunk)
    notes.seek(0)
    metadata = _metadata(PngImagePlugin.PngImageFile(notes), chunks)
    file.seek(0)
    pil_image = PngImagePlugin.PngImageFile(file)
    icc = pil_image.info.get("icc_profile") if b"iCCP" in chunks else None
    first = int(bool(pil_image.default_image))
    count, deep = pil_image.n_frames - first, chunks[b"IHDR"][8] == 16
    if first:
        lost.append("the still that stands in for the animation")
    if deep and pil_image.n_frames > 1:
        lost.append("the low 8 of the animation's 16 bits")
    turn = exif.orientation(request.path, metadata.exif, metadata.xmp)
    for index in range(first, pil_image.n_frames):
        if deep and pil_image.n_frames == 1:
            import imagecodecs

            file.seek(0)
            samples = imagecodecs.png_decode(file.read())
        else:
            pil_image.seek(index)
            pil_image.load()
            if b"tRNS" not in chunks:
                pil_image.info.pop("transparency", None)
            samples = pillow.samples(pil_image)
        milliseconds = Fraction(pil_image.info["duration"]) if count > 1 else None
        yield from_samples(
            samples,
            space=_space(request, chunks, icc if isinstance(icc, bytes) else None, samples),
            orientation=turn,
            metadata=metadata,
            count=count,
            duration=None if milliseconds is None else (milliseconds / 1000).limit_denominator(),
            own=own,
            own_names=tuple(filter(None, itertools.starmap(_name, own))),
            lost=tuple(lost),
        )


def enlarged(image: DecodedImage, factor: float) -> DecodedImage:
    """EXIF and XMP are written afresh, however the file held them."""

    def states_size(chunk: Chunk) -> bool:
        kind, key = chunk[0], chunk[1].partition(b"\0")[0]
        return kind == b"eXIf" or (kind in _TEXT and key in (_XMP, b"Raw profile type exif"))

    kept = itertools.filterfalse(states_size, image.own)
    return replace(image, own=[*kept, *filter(states_size, _described(image))])


def _described(image: DecodedImage) -> Iterator[Chunk]:
    space, metadata = image.space, image.metadata
    if space.codes:
        yield b"cICP", bytes([*space.codes, 0, 1])
    if space.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(space.icc)
    if display := metadata.mastering:
        yield b"mDCV", display[8:12] + display[:8] + display[12:]
    if metadata.light_level:
        yield b"cLLI", struct.pack(">II", *(10_000 * nits for nits in metadata.light_level))
    if metadata.dpi:
        yield b"pHYs", struct.pack(">IIB", *(min(round(d / _INCH), 2**31) for d in metadata.dpi), 1)
    elif metadata.aspect != 1:
        yield b"pHYs", struct.pack(">IIB", *pillow.ratio(metadata.aspect)[::-1], 0)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    for key, text in ((_XMP, metadata.xmp), (_COMMENT, metadata.comment)):
        if text:
            yield b"iTXt", key + bytes(5) + text.decode(errors="replace").encode()


def _encoded(image: DecodedImage) -> tuple[bytes, list[bytes]]:
    """The contents of IHDR and of each IDAT."""
    if image.bits == 16:
        import imagecodecs

        data = bytes(imagecodecs.png_encode(image.samples(), 3))
    else:
        data = pillow.encoded(image.samples(), "PNG", compress_level=3)
    chunks = list(_chunks(io.BytesIO(data)))
    return chunks[0][1], [content for kind, content in chunks if kind == b"IDAT"]


def write_frames(file: BinaryIO, images: Iterable[DecodedImage], quality: int | None) -> None:
    order = itertools.count()
    for index, image in enumerate(images):
        header, parts = _encoded(image)
        if index == 0:
            file.write(SIGNATURE)
            own = _described(image) if image.own is None else image.own
            for chunk in [(b"IHDR", header), *own]:
                _put(file, *chunk)
            if image.count > 1:
                _put(file, b"acTL", struct.pack(">II", image.count, image.metadata.plays))
        if image.duration is not None:
            delay = pillow.ratio(image.duration)
            _put(file, b"fcTL", struct.pack(">I8s8xHH2x", next(order), header[:8], *delay))
        for part in parts:
            _put(file, *((b"fdAT", next(order).to_bytes(4) + part) if index else (b"IDAT", part)))
    _put(file, b"IEND", b"")


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    write_frames(file, [image], quality)
