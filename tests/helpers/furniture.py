"""Tiny assets for the scene generator, in Sweet Home 3D's and Freedoom's formats."""

import io
import struct
import zipfile

from PIL import Image
from support import scenery

from relume.training.scenes.library import Library
from relume.training.scenes.pack import Sources, cached_pack

VARIETY = 0.02
PYRAMID = """mtllib item.mtl
v 0 0 0
v 1 0 0
v 0 0 1
v 0.3 1 0.3
vt 0 0
vt 1 0
vt 0 1
usemtl cloth
f 1/1 2/2 4/3
f 2/1 3/2 4/3
usemtl paint
f 3/1 1/2 4/3
"""
MATERIALS = "newmtl cloth\nKd 1 1 1\nmap_Kd item.png\nnewmtl paint\nKd 0.8 0.2 0.1\n"


def write_library(folder):
    catalogue = []
    with zipfile.ZipFile(folder / "BlendSwap-CC-0.sh3f", "w") as archive:
        for n in range(1, 17):
            texture = io.BytesIO()
            Image.fromarray(scenery(32, 32, n)).save(texture, "PNG")
            archive.writestr(f"{n}/item.obj", PYRAMID)
            archive.writestr(f"{n}/item.mtl", MATERIALS)
            archive.writestr(f"{n}/item.png", texture.getvalue())
            fields = {
                "model": f"/{n}/item.obj",
                "width": 80,
                "height": 120,
                "depth": 60,
                "creator": "Relume",
            }
            catalogue += [f"{key}#{n}={value}" for key, value in fields.items()]
        archive.writestr("PluginFurnitureCatalog.properties", "\n".join(catalogue))
    return folder


def write_wad(path):
    """A floor and a wall of colour 1, which is red, and a sprite whose upper half is colour 2."""

    def patch(side, rows, colour):
        column = bytes([0, rows, 0, *[colour] * rows, 0, 255])
        return struct.pack(f"<4H{side}I", side, side, 0, 0, *[8 + 4 * side] * side) + column

    lumps = {"FREEDOOM": b"", "PLAYPAL": bytes([0, 0, 0, 200, 0, 0, 0, 0, 200]).ljust(768)}
    lumps |= {"F_START": b"", "FLOOR": bytes([1] * 4096), "F_END": b""}
    lumps |= {"P_START": b"", "P_END": b"", "S_START": b"", "SPRITE": patch(32, 16, 2)}
    entries = [*lumps.items(), ("S_END", b""), ("P_START", b""), ("WALL", patch(64, 64, 1))]
    data = directory = b""
    for name, lump in entries:
        directory += struct.pack("<II8s", 12 + len(data), len(lump), name.encode())
        data += lump
    path.write_bytes(struct.pack("<4sII", b"IWAD", len(entries), 12 + len(data)) + data + directory)
    return path


def small_sources(folder):
    return Sources(write_library(folder), write_wad(folder / "freedoom2.wad"), folder)


def small_pack(folder):
    return cached_pack(small_sources(folder))


def small_library(folder):
    return Library.open(small_pack(folder), variety=VARIETY)


def small_options(folder):
    """For `relume pairs`, with nothing from the system: no Freedoom, fonts or wallpapers."""
    absent = ["--freedoom", folder / "absent.wad", "--fonts", folder, "--photos", folder]
    return ["--assets", folder, *absent, "--variety", VARIETY]
