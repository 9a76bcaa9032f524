"""From a seed to a scene and its views: cameras, light, and each game's style."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import exteriors, interiors, records
from relume.training.scenes.geometry import Camera, Geometry, pixel_centres
from relume.training.scenes.hud import draw_hud
from relume.training.scenes.library import Library
from relume.training.scenes.scene import TURN, Random, Scene, Viewpoint, rotation
from relume.training.scenes.textures import colour

Size = tuple[int, int]  # width and height
_KINDS = {  # and their weights
    interiors.level: 7,
    exteriors.landscape: 6,
    exteriors.street: 2,
    interiors.room: 2,
    exteriors.blocks: 2,
    interiors.closeup: 2,
}
_GOOD_VIEWPOINTS = 4  # a scene with fewer is dropped
_PROBES = (18, 16)


@dataclass(frozen=True)
class Style:
    """What a game, and whoever recorded it, does to the shaded image. 0 turns a step off."""

    samples: int  # along a pixel's side
    key: float  # the mean linear level that exposure aims for
    emission_exposure: float  # at least this, so that glowing things stay bright in a dark frame
    white_heat: float  # how far they whiten where hottest
    smoke: float
    smoke_threshold: float
    bloom: float
    filmic: float  # from clipping to a soft shoulder
    contrast: float
    saturation: float
    softness: float  # below 0 it sharpens
    compression: float  # the finest step of the DCT's coefficients
    grain: float
    seed: int  # of smoke and grain

    @classmethod
    def random(cls, rng: Generator) -> "Style":
        random = Random(rng)
        return cls(
            samples=2 if random.chance(0.3) else 1,
            key=math.exp(random.uniform(-3.5, -1.2) + random.sometimes(0.2, 0.4, 1.0)),
            emission_exposure=random.uniform(0.5, 1.2),
            white_heat=random.sometimes(0.5, 0.02, 0.2),
            smoke=random.sometimes(0.08, 0.2, 0.9),
            smoke_threshold=random.uniform(0.3, 1.5),
            bloom=random.sometimes(0.3, 0.1, 0.5),
            filmic=random.sometimes(0.6, 0.3, 1),
            contrast=random.uniform(0.88, 1.25),
            saturation=random.uniform(0.75, 1.4),
            softness=random.sometimes(0.5, -0.4, 1),
            compression=random.sometimes(0.3, 0.004, 0.03),
            grain=random.sometimes(0.15, 0, 0.012),
            seed=random.integer(0, 2**63),
        )


@dataclass(frozen=True)
class View:
    camera: Camera
    look: Array  # `records.LOOK`
    style: Style
    hud: Array | None  # [H, W, 4] uint8


@dataclass(frozen=True)
class SceneViews:
    """A scene and the views to draw of it."""

    geometry: Geometry
    views: list[View]
    size: Size
    ceiling: float  # its height, or infinity


def random_scene(library: Library, rng: Generator, *, held_out: bool) -> Scene:
    scene = Scene(library, rng, held_out=held_out)
    scene.pick([kind for kind, weight in _KINDS.items() for _ in range(weight)])(scene)
    return scene


def camera_at(viewpoint: Viewpoint, centre: Array, focal: float, lines: float) -> Camera:
    right, up, forward = viewpoint.orientation.T
    return Camera(viewpoint.eye, np.array([right, -up, forward]), centre, focal, lines)


def _camera(random: Random, viewpoint: Viewpoint, size: Size, whole: bool) -> Camera:
    """Unless it is `whole`, the image is a window of a 16:9 screen of 480 to 1100 lines."""
    width, height = size
    # A tiny window of such a screen would show nothing, and a large one would reach far beyond it.
    lines = max(480 * 2.3 ** random.uniform(0, 1) * min(height / 256, 1), height * 15 / 16)
    lines = height if whole else lines
    focal = lines / 2 / math.tan(math.radians(random.uniform(50, 92)) / 2)
    slack = np.zeros(2) if whole else np.maximum([lines * 16 / 9 - width, lines - height], 0)
    shift = slack * (random.rng.triangular(-1, 0, 1), random.uniform(-1, 0.8))
    return camera_at(viewpoint, (shift + size) / 2, focal, lines)


def random_look(scene: Scene, camera: Camera) -> Array:
    """Day or night, and the features of a game's renderer, as `records.LOOK`."""
    rng, night = scene.rng, scene.chance(0.13)
    sun = rotation(scene.uniform(0, TURN), scene.uniform(0.5 if scene.indoors else 0.3, 1.3))[:, 2]
    warmth = np.array([1, 0.82, 0.55]) ** scene.uniform(-0.3, 1.5)
    zenith = (
        colour(rng, (0.55, 0.65) if scene.chance(0.8) else (0, 1), (0.1, 0.8), (0.55, 1)) ** 2.2
    )
    haze = colour(rng, (0.5, 0.62) if scene.chance(0.6) else (-0.05, 0.15), (0, 0.5), (0.75, 1))
    horizon = 0.3 * zenith + 0.7 * haze**2.2
    ambient = (zenith / zenith.max()) ** scene.uniform(0, 0.35) * scene.uniform(0.25, 0.8)
    sunshine, shadows = scene.uniform(0.3, 1.8), scene.sometimes(0.6, 0.6, 1)
    dim = scene.indoors or night
    if dim:
        ambient = colour(rng, saturation=(0, 0.35), value=(1, 1)) ** 2.2 * scene.uniform(0.12, 0.6)
        sunshine, shadows = scene.uniform(0.1, 0.7), shadows if scene.chance(0.15) else 0
        zenith, horizon = (
            (zenith * 0.06, horizon * 0.1) if night else (ambient * 0.6, ambient * 0.7)
        )
    focus, fog = camera.eye + camera.axes[2] * 5, math.exp(scene.uniform(-6.5, -3.6))
    lamps = sorted(scene.lamps, key=lambda lamp: math.dist(focus, lamp["position"]))
    lamps = lamps[: records.MOST_LAMPS if dim else 2]
    look = records.record(
        records.LOOK,
        sun=sun,
        sun_colour=warmth * sunshine,
        fog=fog if scene.chance(0.6) else 0,
        ambient_up=ambient,
        ambient_down=ambient * warmth * scene.uniform(0.4, 1),
        fog_colour=horizon * scene.uniform(0.5, 1),
        shadows=shadows,
        penumbra=scene.sometimes(0.5, 0.01, 0.06),
        baked_occlusion=scene.sometimes(0.55, 0.2, 1.2),
        bump=scene.sometimes(0.4, 0.2, 0.9),
        specular=scene.sometimes(0.5, 0, 0.6),
        wrap=scene.sometimes(0.5, 0, 0.6),
        lamp_count=len(lamps),
    )
    look["lamps"][: len(lamps)] = lamps
    sky = look["sky"]
    sky["zenith"], sky["horizon"], sky["stars"] = zenith, horizon, night
    sky["clouds"] = scene.uniform(0.2, 0.7)
    look["noise_texture"] = scene.pick(scene.pools.textures["cloud"])
    sky["hills"] = scene.sometimes(0.5, 0.1, 0.5)
    look["grazing_blur"], look["seed"] = scene.uniform(0.2, 0.8), scene.integer(0, 1 << 16)
    look["flat"], look["light_map"] = scene.chance(0.08), scene.sometimes(0.4, 0.2, 0.9)
    sky["cartoon"] = scene.sometimes(0.5 if scene.floating else 0.08, 2, 14)
    sky["backdrop"] = colour(rng, saturation=(0.3, 1), value=(0.3, 0.9)) ** 2.2
    return look


def is_worth_drawing(scene: Scene, geometry: Geometry, camera: Camera, size: Size) -> bool:
    """Whether the camera is clear of things, sees more than sky, and more than a few planes."""
    probes = pixel_centres(*_PROBES) * np.divide(size, _PROBES)
    distance = geometry.cast(scene.library, camera, probes)["distance"]
    creases = abs(np.diff(np.log(distance), 2, axis=1)) > 0.03
    is_clear = np.quantile(distance, 0.35) > scene.clearance
    return bool(is_clear and (distance < 1000).mean() > 0.3 and creases.mean() > 0.2)


def _cameras(scene: Scene, size: Size, whole: bool) -> Iterator[tuple[Camera, Array]]:
    """With their looks. A scene with enough good viewpoints uses them again and again."""
    bare, good = scene.geometry(), []
    for viewpoint in scene.viewpoints:
        camera = _camera(scene, viewpoint, size, whole)
        look = random_look(scene, camera)
        if is_worth_drawing(scene, bare, camera, size):
            scene.put_player(viewpoint)
            good.append(viewpoint)
            yield camera, look
    for viewpoint in itertools.cycle(good if len(good) >= _GOOD_VIEWPOINTS else []):
        camera = _camera(scene, viewpoint, size, whole)
        yield camera, random_look(scene, camera)


def compose(
    library: Library,
    seed: int | Sequence[int],
    *,
    size: Size,
    views: int,
    held_out: bool = False,
    whole: bool = False,
) -> SceneViews:
    """The seed decides everything. `whole` views are whole screens without a HUD, not windows."""
    rng, cameras = np.random.default_rng(seed), list[tuple[Camera, Array]]()
    while len(cameras) < views:
        scene = random_scene(library, rng, held_out=held_out)
        cameras = list(itertools.islice(_cameras(scene, size, whole), views))
    chosen = []
    for camera, look in cameras:
        style, has_hud = Style.random(rng), rng.random() < 0.5 and not whole
        hud = draw_hud(rng, size, library.fonts, library.sprites) if has_hud else None
        chosen.append(View(camera, look, style, hud))
    return SceneViews(scene.geometry(), chosen, size, scene.ceiling)


def camera_move(rng: Generator, view: View, frames: int) -> list[View]:
    pace = rng.choice([0.2, 1.0])
    step, turn = rng.normal(size=3) * 0.03 * pace, rng.normal(size=3) * 0.008 * pace
    return [replace(view, camera=view.camera.moved(n * step, n * turn)) for n in range(frames)]


def motion(library: Library, scene_views: SceneViews, camera: Camera, previous: Camera) -> Array:
    """[H, W, 2]: from each pixel to where the `previous` camera saw the same point."""
    centres = pixel_centres(*scene_views.size)
    distance = scene_views.geometry.cast(library, camera, centres)["distance"]
    positions = camera.eye + camera.rays(centres) * distance[..., None]
    return (previous.project(positions) - centres).clip(
        -max(scene_views.size), max(scene_views.size)
    )
