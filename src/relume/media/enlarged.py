"""A picture's metadata, and whatever else goes with its pixels, at a larger size."""

from dataclasses import replace

from relume.arrays import Array
from relume.media import formats, stated_sizes
from relume.media.formats import Format
from relume.media.picture import Picture


def enlarged(picture: Picture, pixels: Array, factor: float, target: Format | None) -> Picture:
    """With `pixels` in place of its own. `target` is the format that is to keep all of it."""
    new = replace(picture, pixels=pixels, motion=None, depth=None)
    size, metadata = new.stored_size, picture.metadata
    metadata = replace(
        metadata,
        exif=metadata.exif and stated_sizes.in_exif(metadata.exif, size, factor),
        xmp=metadata.xmp and stated_sizes.in_xmp(metadata.xmp, size, factor),
    )
    new = replace(new, metadata=metadata)
    if target is formats.BY_NAME[picture.format] and hasattr(target.module, "enlarged"):
        new = target.module.enlarged(new, factor)
    return new
