"""A tiny furniture library in Sweet Home 3D's format."""

import io
import zipfile

from PIL import Image
from support import scenery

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
