"""The scene generator: its assets, its tracer against Mitsuba's rays, and its pictures."""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from furniture import VARIETY, small_library, small_sources, write_wad
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES

from relume import RelumeError
from relume.files import cached
from relume.training.scenes import exteriors, freedoom, interiors, native, path_tracer, records
from relume.training.scenes.geometry import pixel_centres, radiance
from relume.training.scenes.library import Library
from relume.training.scenes.pack import Pack, Sources, cached_pack, make_pack
from relume.training.scenes.post import PostProcess
from relume.training.scenes.scene import Scene, Viewpoint, rotation, vector
from relume.training.scenes.tracer import Tracer, as_image, whole_frame
from relume.training.scenes.views import SceneViews, Style, View, camera_at, compose

pytestmark = pytest.mark.xdist_group("scenes")
KINDS = [interiors.level, interiors.room, interiors.closeup]
KINDS += [exteriors.street, exteriors.landscape, exteriors.blocks]
CLEAN = Style(1, 0.15, 1, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0)
SIZE = (70, 50)  # no multiple of a block or a tile


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return tmp_path_factory.mktemp("assets")


@pytest.fixture(scope="module")
def library(assets):
    return small_library(assets)


@pytest.fixture(scope="module")
def pack(assets, library):
    return cached_pack(Sources(assets, assets / "freedoom2.wad", assets))


@pytest.fixture(scope="module")
def tracer(library):
    return Tracer(library, "cpu")


def corner(library, *, glowing=False, wall=True):
    """Grey ground in flat light, and a low wall 4 metres ahead with sky above it."""
    scene = Scene(library, np.random.default_rng(0), held_out=False)
    scene.put("box", (0, -1, 0), (400, 1, 400), scene.add(records.material(tint=0.4)))
    paint = records.material(tint=(0.9, 0.1, 0.1), emission=3) if glowing else scene.materials[-1]
    if wall:
        scene.put("box", (0, 0, 4.5), (400, 2, 1), scene.add(paint))
    viewpoint = Viewpoint(vector(0, 1, 0), rotation(0), 0, None)
    camera = camera_at(viewpoint, np.array([32.0, 48]), 80, 96)
    look = records.record(records.LOOK, sun=(0, 1, 0), ambient_up=0.5, ambient_down=0.5)
    look["sky"]["zenith"] = look["sky"]["horizon"] = 0.3
    return SceneViews(scene.geometry(), [View(camera, look, CLEAN, None)], (64, 96), np.inf)


SKY, WALL, CREASE, OPEN = np.s_[:26], np.s_[32:40], np.s_[66:70], np.s_[90:]  # its rows


def test_a_pack_keeps_its_assets_and_their_credits(pack, assets):
    stored, made = Pack.open(pack), make_pack(small_sources(assets))
    assert (stored.files, stored.sources) == (made.files, made.sources)
    assert [s["licence"] for s in stored.sources] == ["CC0-1.0", "BSD-3-Clause", "CC0-1.0"]
    for a, b in zip(stored.models, made.models, strict=True):
        assert a[:4] == b[:4]
        for x, y in zip(a.parts, b.parts, strict=True):
            assert x[2:] == y[2:]
            assert all(map(np.array_equal, x.triangles(), y.triangles()))
    corners = np.concatenate([part.triangles()[0] for part in stored.models[0].parts])
    assert np.array_equal(
        [corners.min((0, 1)), corners.max((0, 1))], [[-0.5, 0, -0.5], [0.5, 1, 0.5]]
    )
    assert cached_pack(Sources(pack)) == pack


def test_the_stored_pack_still_opens():
    stored = Pack.open(FIXTURES / "assets-v1.npz")
    assert [(model.held_out, model.size) for model in stored.models] == [
        (False, (0.8, 1.2, 0.6)),
        (True, (0.8, 1.2, 0.6)),
    ]
    assert sum(len(part.triangles()[0]) for part in stored.models[0].parts) == 3
    assert {file.kind for file in stored.files} == {"skin", "floor", "wall", "sprite"}
    assert stored.sources[1]["name"] == "Freedoom"


def rewritten(folder, change=lambda manifest: None, **arrays):
    stored = dict(np.load(FIXTURES / "assets-v1.npz"))
    manifest = json.loads(stored["manifest"].tobytes())
    change(manifest)
    stored["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez(folder / "changed.npz", **stored | arrays)
    return folder / "changed.npz"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(version=2), "Upgrade"),
        (lambda m: m["models"][0]["parts"][0].update(skin=99), "out of range"),
        (lambda m: m["models"][0]["parts"][0].update(indices=1), "do not match"),
        (lambda m: m["models"][0].update(size=[1, float("nan"), 1]), "no size"),
        (lambda m: m["models"][1].update(held_out=False), "too little furniture"),
        (lambda m: m["files"][0].update(kind="../x"), "unknown kind"),
    ],
)
def test_a_bad_pack_is_explained(tmp_path, change, cause):
    with pytest.raises(RelumeError, match=cause):
        Pack.open(rewritten(tmp_path, change))


def test_a_pack_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    for path in (tmp_path / "pickle", rewritten(tmp_path, indices=np.array([Trap()]))):
        with pytest.raises(RelumeError, match="not a readable asset pack"):
            Pack.open(path)
    assert not (tmp_path / "sprung").exists()


@settings(max_examples=60)
@given(place=st.integers(0, 10**6), byte=st.integers(0, 255))
def test_damaged_assets_are_read_or_refused(tmp_path_factory, place, byte):
    path = tmp_path_factory.getbasetemp() / "damaged-assets"
    wad = write_wad(path).read_bytes()
    for read, data in (
        (freedoom.images, wad),
        (Pack.open, (FIXTURES / "assets-v1.npz").read_bytes()),
    ):
        damaged = bytearray(data)
        damaged[-1 - place % 700] = byte  # where both keep their directories
        path.write_bytes(damaged)
        with contextlib.suppress(RelumeError):
            assert read(path) is not None


def test_freedooms_images_are_read_and_other_games_are_refused(tmp_path):
    path = write_wad(tmp_path / "doom.wad")
    images = dict(freedoom.images(path))
    assert images["floor"].shape == images["wall"].shape == (64, 64, 3)
    assert (images["floor"] == (200, 0, 0)).all() and (images["wall"] == (200, 0, 0)).all()
    assert (images["sprite"][:16] == (0, 0, 200, 255)).all() and not images["sprite"][16:].any()
    path.write_bytes(path.read_bytes().replace(b"FREEDOOM", b"ANOTHER\0"))
    with pytest.raises(RelumeError, match="not Freedoom's"):
        freedoom.images(path)


def test_the_cache_makes_once_and_keeps_nothing_unfinished():
    def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(RelumeError, match=r"No space.*RELUME_CACHE"):
        cached("test", 1, fail)
    folder = cached("test", 1, lambda folder: (folder / "whole").touch())
    assert [path.name for path in cached("test", 1, fail).iterdir()] == ["whole"]
    assert cached("test", 2, lambda _: None) != folder


def test_a_library_is_the_same_on_any_count_of_threads(library, pack, tmp_path, monkeypatch):
    monkeypatch.setenv("RELUME_CACHE", str(tmp_path))
    again = pickle.loads(pickle.dumps(Library.open(pack, variety=VARIETY, workers=3)))
    assert all(table.tobytes() == again.tables[n].tobytes() for n, table in library.tables.items())
    assert again.credits[0] == "Sweet Home 3D furniture: BlendSwap-CC-0 (CC0-1.0), by Relume"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("held_out", [False, True])
def test_each_split_has_its_own_furniture(library, kind, held_out):
    own, other = (library.held_out, library.training)[:: 1 if held_out else -1]
    scene = Scene(library, np.random.default_rng(2), held_out=held_out)
    kind(scene)
    meshes = {placement.mesh for placement in scene.placements}
    assert meshes & set(own.meshes["any"]) and not meshes & set(other.meshes["any"])
    assert not {int(m["texture"]) for m in scene.materials} & set(other.textures["skin"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_rays_meet_what_mitsubas_meet(library, kind):
    scene = Scene(library, np.random.default_rng(3), held_out=False)
    kind(scene)
    geometry, points = scene.geometry(), pixel_centres(40, 30).reshape(-1, 2)
    mitsuba = path_tracer.PathTracer(library, SceneViews(geometry, [], (40, 30), scene.ceiling))
    ours, theirs = [], []
    for viewpoint in scene.viewpoints[:4]:
        camera = camera_at(viewpoint, np.array([20, 15]), 30, 30)
        ours.append(geometry.cast(library, camera, points)["distance"])
        rays = camera.rays(points)
        theirs.append(mitsuba.cast(np.broadcast_to(camera.eye, rays.shape), rays).distance)
    # The rest graze an edge, or a cut-out's texel.
    assert np.isclose(ours, np.minimum(theirs, records.SKY_DISTANCE), 1e-3, 1e-3).mean() > 0.995
    assert np.isfinite(theirs).mean() > 0.3


def test_the_aovs_describe_the_scene(library, tracer):
    pairs = tracer.pairs(corner(library))
    normal, depth, occlusion = (as_image(layer).astype(int) for layer in pairs[2:5])
    assert (normal[SKY] == 128).all()
    assert abs(normal[WALL] - (128, 128, 0)).max() <= 1
    assert abs(normal[OPEN] - (128, 0, 128)).max() <= 1
    assert 2 ** (depth[48, 32] / 255 * 12 - 2) == pytest.approx(4, rel=0.02)
    assert occlusion[SKY].min() == 255 and occlusion[OPEN].min() > 250
    assert occlusion[CREASE].mean() < 230


def test_the_target_deepens_a_crease_and_keeps_the_sky_and_the_brightness(library, tracer):
    frame, target = (as_image(layer).astype(float) for layer in tracer.pairs(corner(library))[:2])
    assert np.ptp(frame[30:]) <= 1
    assert target[CREASE].mean() < 0.85 * frame[CREASE].mean()
    assert abs(target - frame)[SKY].max() <= 1
    assert target[30:].mean() == pytest.approx(frame[30:].mean(), rel=0.03)


def test_what_is_blown_out_is_not_darkened(library, tracer):
    scene_views = corner(library)
    bright = replace(scene_views.views[0], style=replace(CLEAN, key=1.25))
    frame, target = map(as_image, tracer.pairs(replace(scene_views, views=[bright]))[:2])
    assert frame[CREASE].min() == target[CREASE].min() == 255


def test_what_glows_lights_the_ground_beside_it(library, tracer):
    pairs = tracer.pairs(corner(library, glowing=True))
    frame, target = (as_image(layer)[70:80].mean((0, 1)) for layer in pairs[:2])
    assert abs(frame[0] - frame[2]) < 1
    assert target[0] > 1.3 * target[2]


@pytest.mark.slow
def test_path_tracing_keeps_open_ground_and_darkens_a_crease(library):
    rng = np.random.default_rng(0)
    bare, walled = corner(library, wall=False), corner(library)
    (view,) = bare.views
    view.look["sun_colour"] = 0.25
    light = path_tracer.PathTracer(library, bare).light(rng, view, 8)
    assert light[56:-4, 4:-4] == pytest.approx(0.5 + 0.25, rel=0.03)
    image = path_tracer.PathTracer(library, walled).image(rng, walled.views[0], 8)
    assert image[CREASE].mean() < 0.85 * image[OPEN].mean()
    assert image[SKY] == pytest.approx(0.3, rel=0.01)


@pytest.mark.slow
def test_path_tracing_adds_lamps_up_and_lets_a_wall_hide_them(library):
    def ground(scene_views):
        (view,) = scene_views.views
        view.look["ambient_up"], view.look["lamp_count"] = 0, 2
        view.look["lamps"][:2] = [((0, 1, 6), (1, 0, 0), 1e3), ((0, 1, 6), (0, 0.5, 0), 1e3)]
        light = path_tracer.PathTracer(library, scene_views).light(
            np.random.default_rng(0), view, 16
        )
        return light[86:90, 24:40].mean((0, 1))  # 2 metres ahead

    cosine = 1 / np.hypot(4, 1)
    assert ground(corner(library, wall=False))[:2] == pytest.approx([cosine, cosine / 2], rel=0.08)
    assert ground(corner(library)).max() < 0.01


@pytest.mark.parametrize("samples", [1, 2])
def test_points_are_shaded_as_a_frame_is(library, tracer, samples):
    scene_views = compose(library, 5, size=SIZE, views=3)
    views = [
        replace(path_tracer.plain(v), style=replace(v.style, samples=samples))
        for v in scene_views.views
    ]
    for view in views:
        view.look["penumbra"] = 0
    for view, aovs in zip(views, tracer.aovs(replace(scene_views, views=views)), strict=True):
        shaded = scene_views.geometry.shade_frame(library, view.camera, view.look, SIZE, samples)
        assert np.isclose(radiance(shaded), as_image(aovs.game), 1e-3, 1e-4).mean() > 0.999


def test_the_seed_decides_the_pairs(library, tracer):
    state = torch.get_rng_state()
    scene_views = pickle.loads(pickle.dumps(compose(library, [7, 1], size=SIZE, views=45)))
    first = tracer.pairs(replace(scene_views, views=scene_views.views[::4]))
    again = compose(library, [7, 1], size=SIZE, views=45)
    assert all(map(torch.equal, first, tracer.pairs(replace(again, views=again.views[::4]))))
    assert torch.cat(first, 1).shape == (12, 12, 50, 70)
    other = tracer.pairs(compose(library, [7, 2], size=SIZE, views=1))
    assert not torch.equal(other.input[0], first.input[0])
    assert torch.equal(state, torch.get_rng_state())


def test_every_step_of_a_style_treats_both_sides_alike(library, tracer):
    scene_views = compose(library, 1, size=SIZE, views=1)
    aovs, hud = next(tracer.aovs(scene_views)), np.zeros((50, 70, 4), np.uint8)
    hud[:10], hud[10:20] = 128, 255
    clean = PostProcess(
        replace(scene_views.views[0], style=CLEAN, hud=hud), aovs.game, aovs.emission
    )
    for change in ("smoke", "softness", "compression", "grain", "filmic"):
        view = replace(
            scene_views.views[0], style=replace(CLEAN, **{change: 0.3}, smoke_threshold=-9), hud=hud
        )
        post = PostProcess(view, aovs.game, aovs.emission)
        pair = post.pair(aovs)
        assert not torch.equal(post.frame, clean.frame)
        assert torch.equal(post.finish(post.tone_map(aovs.game)), post.frame)
        assert torch.equal(pair.input[..., :20, :], pair.target[..., :20, :])
        assert not torch.equal(pair.input, pair.target)


def test_a_whole_frame_shows_one_view_at_any_size(library):
    small = whole_frame(library, 4, (80, 45), samples=2).astype(float)
    large = whole_frame(library, 4, (160, 90)).reshape(45, 2, 80, 2, 3).mean((1, 3))
    assert abs(small - large).mean() < 0.25 * small.std()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_the_tracer_compiles_for_an_h100():
    path = native.compile_cuda((9, 0))
    assert b"gather_kernel" in path.read_bytes()


BARE = """
import sys
from pathlib import Path
absent = "av", "OpenImageIO", "trimesh", "mitsuba", "pyoidn", "scipy", "threadpoolctl", "cyclopts"
sys.modules.update(dict.fromkeys(absent))
from relume.training.scenes import native
from relume.training.scenes.library import Library
from relume.training.scenes.tracer import Tracer
from relume.training.scenes.views import compose
native._installed = lambda name: None
library = Library.open(Path(sys.argv[1]), variety=float(sys.argv[2]))
shoot = compose(library, 0, size=(70, 50), views=2)
print(Tracer(library, "cpu").pairs(shoot).target.numpy().mean())
"""


@pytest.mark.slow
def test_a_clone_that_was_never_built_traces_from_a_pack(library, pack, tracer):
    command = [sys.executable, "-c", BARE, pack, str(VARIETY)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    built = tracer.pairs(compose(library, 0, size=SIZE, views=2)).target.float().mean()
    assert float(run.stdout) == pytest.approx(built.item(), abs=0.5)
