"""Draws courtyard.png, a scene in no training set, and the README's before-and-after of it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import relume
from relume.training.scenes import game, look, mesh, textures
from relume.training.scenes.build import Scene
from relume.training.scenes.mesh import Material, Part
from relume.training.scenes.tracer import Tracer

WIDTH, HEIGHT = 768, 640


def stone(seed: int, kind: str, natural: bool = False) -> Material:
    return Material(textures.surface(np.random.default_rng(seed), [], kind=kind, natural=natural))


def courtyard(rng: np.random.Generator) -> list[Part]:
    paving, wall, trim = stone(31, "earth"), stone(12, "earth"), stone(23, "grey")
    rock, green = stone(13, "earth", True), stone(8, "plant", True)
    lamp = Material(tint=(1.0, 0.62, 0.22), emission=2.5)

    def box(low: tuple[float, ...], high: tuple[float, ...], material: Material) -> Part:
        return mesh.box(np.array(low), np.array(high), material, 2.0)

    parts = [box((-30, -1, -30), (30, 0, 30), paving), box((-9, 0, 6), (9, 4.4, 7), wall)]
    parts += [box((3.6, 0, -4), (5, 3.4, 6), wall), box((-9, 4.4, 5.7), (9, 4.7, 7), trim)]
    parts += [box((-9, 0, 3.4 + 0.4 * i), (3.6, 0.2 + 0.2 * i, 6), trim) for i in range(3)]
    for x in (-4.2, -1.2, 1.8):
        parts.append(mesh.arch(1.0, 0.4, 0.8, trim, 2.0).placed(np.array([x, 2.5, 5.6])))
        parts += [box((x + s, 0, 5.2), (x + s + 0.4, 2.5, 6), trim) for s in (-1.4, 1.0)]
        parts.append(box((x - 0.13, 2.1, 5.7), (x + 0.13, 2.5, 6), lamp))
    for x, z, size in ((-1.5, 1.2, 0.55), (-0.7, 0.9, 0.28), (-2.1, 0.4, 0.25), (1.2, 2.6, 0.35)):
        parts.append(mesh.boulder(rng, rock, 0.15, 3).placed(np.array([x, size / 2, z]), 0, size))
    for x, y, z in ((2.7, 0.6, 2.0), (2.9, 1.2, 2.4), (-3.2, 0.5, 2.6)):
        reach = mesh.unit(rng.normal(size=(900, 3)))
        tips = (reach + rng.normal(size=reach.shape) * 0.5) * 0.22
        parts.append(mesh.leaves(rng, reach * 0.5 + [x, y, z], tips, 0.06, green, False))
    return parts


def main() -> None:
    rng, folder = np.random.default_rng(391), Path(__file__).parent
    tracer = Tracer(courtyard(np.random.default_rng(0)))
    camera = game.Camera(np.array([-1.6, 1.7, -2.6]), mesh.unit(np.array([0.22, -0.08, 1])), 640)
    surface = tracer.surface(camera.eye, camera.rays(WIDTH, HEIGHT, 2), camera.focal, 0)
    shading = game.shade(rng, Scene(radius=9), tracer, surface)
    frame, _ = look.draw(rng, tracer, camera, surface, shading, 2)
    Image.fromarray(frame).save(folder / "courtyard.png", optimize=True)

    sheet = Image.fromarray(np.hstack([frame, relume.Renderer().render(frame)]))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(26)
    for x, label in ((0, "Input"), (WIDTH, "Relume")):
        pen.text((x + 16, 12), label, "white", font, stroke_width=2, stroke_fill="black")
    sheet.save(folder / "before-after.jpg", quality=92, subsampling=0)


if __name__ == "__main__":
    main()
