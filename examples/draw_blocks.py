"""Draws what each block of the network makes of a picture. Needs Relume's `torch` extra.

python examples/draw_blocks.py docs/courtyard.png blocks.png [--model nvngx_dlssnr.dll]
"""

import argparse
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

import relume

TILE, LABEL = 320, 18  # a tile's longer side and its label's height, in pixels


def false_colour(tokens: NDArray[np.float32]) -> Image.Image:
    """The three directions in which a block's tokens differ most, as red, green and blue."""
    rows = tokens.reshape(-1, tokens.shape[2])
    rows = rows - rows.mean(0)
    directions = np.linalg.eigh(rows.T @ rows).eigenvectors[:, :-4:-1]
    # A direction's sign is arbitrary. Fixing it keeps neighbouring blocks' colours alike.
    values = rows @ (directions * np.sign(directions.sum(0)))
    low, high = np.percentile(values, (1, 99), axis=0)
    levels = np.clip((values - low) / (high - low + 1e-9), 0, 1) * 255
    return Image.fromarray(levels.astype(np.uint8).reshape(*tokens.shape[:2], 3))


def draw(image: Image.Image, model: str) -> Image.Image:
    tiles = {"input": image}
    for number, tokens in relume.block_outputs(np.asarray(image), model=model).items():
        rows, columns, channels = tokens.shape
        tiles[f"block {number}: {columns}x{rows} tokens of {channels}"] = false_colour(tokens)
    width, height = ImageOps.contain(image, (TILE, TILE)).size
    across = math.ceil(math.sqrt(len(tiles)))
    sheet = Image.new("RGB", (across * TILE, math.ceil(len(tiles) / across) * (height + LABEL)))
    for place, (label, tile) in enumerate(tiles.items()):
        x, y = place % across * TILE, place // across * (height + LABEL)
        ImageDraw.Draw(sheet).text((x + 4, y + 3), label, "white")
        sheet.paste(tile.resize((width, height), Image.Resampling.BOX), (x, y + LABEL))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw every block's output for a picture.")
    parser.add_argument("image")
    parser.add_argument("output")
    parser.add_argument("--model", default="default")
    arguments = parser.parse_args()
    try:
        with Image.open(arguments.image) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        image.thumbnail((2 * TILE, 2 * TILE))  # the tiles could show no more
        draw(image, arguments.model).save(arguments.output)
    except (relume.RelumeError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
