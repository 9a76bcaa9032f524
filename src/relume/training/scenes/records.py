"""What Python and the tracer hand each other. native/tracer/records.h has the same layouts."""

from typing import Any

import numpy as np

from relume.arrays import Array

MOST_LAMPS = 8
SKY_DISTANCE = 4000.0  # metres
UV, BOX, TERRAIN = range(3)  # mappings. A terrain's next two materials are its rock and its road
_FLOAT, _INT, _VEC2, _VEC3 = "f4", "i4", "2f4", "3f4"


def _struct(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()))


def record(layout: np.dtype[np.void], **fields: Any) -> Array:
    """One record, as an array of no dimensions. Fields that are left out are zero."""
    made = np.zeros((), layout)
    for name, value in fields.items():
        made[name] = value
    return made


# A leaf holds `count` items from `first` on. With a count of 0, `first` and the next are children.
NODE = _struct(low=_VEC3, first=_INT, high=_VEC3, count=_INT)

TRIANGLE = _struct(
    corner=_VEC3,
    edges=(_FLOAT, (2, 3)),
    material=_INT,  # among the models' materials; or -1, -2, -3 for one of the instance's three
    cutout=_INT,
    padding=_INT,
)

ATTRIBUTES = _struct(normals=(_FLOAT, (3, 3)), uv=(_FLOAT, (3, 2)), uv_density=_FLOAT)

INSTANCE = _struct(
    to_mesh=(_FLOAT, (3, 3)),
    offset=_VEC3,
    root=_INT,  # of the mesh's BVH
    material=_INT,  # the first of three, among the scene's
    scale=_FLOAT,
    recolour=_FLOAT,  # 0 keeps a model's colours, above seeds others, below takes the instance's
)

MATERIAL = _struct(
    texture=_INT,  # or -1
    mapping=_INT,
    scale=_FLOAT,  # repeats a metre, in a box mapping
    bump=_FLOAT,
    tint=_VEC3,
    saturation=_FLOAT,
    gloss=_FLOAT,
    emission=_FLOAT,  # over the albedo
    emission_threshold=_FLOAT,  # darker texels do not glow
    blotches=_FLOAT,  # broad variation, which hides the tiling
    road_width=_FLOAT,  # from its middle, as a share of the terrain's side
    blocky=_FLOAT,  # if not 0, the texture is read unfiltered at this many texels a side
)

CAMERA = _struct(
    eye=_VEC3,
    axes=(_FLOAT, (3, 3)),  # rows: right, down, forward
    centre=_VEC2,  # the principal point, in pixels
    focal=_FLOAT,  # pixels
    lines=_FLOAT,  # the height of the screen of which the image is a window
)

LAMP = _struct(position=_VEC3, colour=_VEC3, reach=_FLOAT)

SKY = _struct(
    zenith=_VEC3,
    horizon=_VEC3,
    backdrop=_VEC3,  # the colour of a cartoon's hills
    clouds=_FLOAT,
    hills=_FLOAT,
    stars=_FLOAT,
    cartoon=_FLOAT,  # if not 0, how fast painted hills fade downward
)

LOOK = _struct(  # the light, and how the game shades. 0 turns a feature off
    sun=_VEC3,  # the direction to it
    sun_colour=_VEC3,
    ambient_up=_VEC3,
    ambient_down=_VEC3,
    fog_colour=_VEC3,
    fog=_FLOAT,  # a metre
    shadows=_FLOAT,  # their opacity
    penumbra=_FLOAT,  # the sun's radius, in radians
    baked_occlusion=_FLOAT,  # the exponent of the game's own ambient occlusion
    light_map=_FLOAT,
    bump=_FLOAT,
    specular=_FLOAT,
    wrap=_FLOAT,  # how far the sun's light wraps round a shape
    flat=_FLOAT,  # 1 for flat shading
    grazing_blur=_FLOAT,  # 0 is as anisotropic filtering, and 1 as plain mip maps
    mip_bias=_FLOAT,
    noise_texture=_INT,
    seed=_INT,
    lamp_count=_INT,
    sky=SKY,
    lamps=(LAMP, MOST_LAMPS),
)

WORLD = _struct(  # addresses: the library's, and then the scene's
    nodes=np.uintp,
    triangles=np.uintp,
    attributes=np.uintp,
    model_materials=np.uintp,
    texels=np.uintp,
    top_nodes=np.uintp,
    instances=np.uintp,
    materials=np.uintp,
)

HIT = _struct(distance=_FLOAT, barycentric=_VEC2, triangle=_INT, instance=_INT)  # -1 for sky

SAMPLE = _struct(  # the game's image at a point, in linear light, is the sum of the first three
    diffuse=_VEC3,
    emission=_VEC3,
    rest=_VEC3,  # highlights, fog and sky
    reflectance=_VEC3,  # `diffuse` under a light of 1
)

GBUFFER = _struct(position=_VEC3, normal=_VEC3, footprint=_FLOAT)
LIGHT = _struct(openness=_FLOAT, sun=_FLOAT, contact=_FLOAT, bounce=_VEC3, reflection=_VEC3)

FRAME = _struct(
    width=_INT,
    height=_INT,
    samples=_INT,  # along a pixel's side
    rays=_INT,  # of occlusion, a pixel
    hits=np.uintp,
    gbuffer=np.uintp,
    light=np.uintp,
    spare_light=np.uintp,
    aovs=np.uintp,
)

SHARED = [NODE, TRIANGLE, ATTRIBUTES, INSTANCE, MATERIAL, CAMERA, LOOK, WORLD, HIT, SAMPLE]
SHARED += [GBUFFER, LIGHT, FRAME]


def material(**fields: Any) -> Array:
    plain = {"texture": -1, "scale": 1, "tint": 1, "saturation": 1, "emission_threshold": -1}
    return record(MATERIAL, **plain | fields)
