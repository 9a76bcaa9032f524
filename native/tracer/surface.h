// Textures and materials: what the surface at a hit is like.
#pragma once

#include "traversal.h"

namespace relume::tracer {

constexpr float kCoarsestLevel = 7;

INLINE Texel blend(Texel a, Texel b, float t) {
  return {lerp(a.rgb, b.rgb, t), lerp(a.alpha, b.alpha, t)};
}

OUTLINED Texel bilinear(const World& world, int texture, int level, Vec2 uv) {
  const Vec2 at = uv * float(kTextureSide >> level) - Vec2{.5f, .5f};
  const int x = floor_to_int(at.x), y = floor_to_int(at.y);
  const auto row = [&](int v) {
    return blend(texel(world, texture, level, x, v), texel(world, texture, level, x + 1, v),
                 at.x - float(x));
  };
  return blend(row(y), row(y + 1), at.y - float(y));
}

INLINE Texel trilinear(const World& world, int texture, float lod, Vec2 uv) {
  lod = clamp(lod, 0, kCoarsestLevel);
  const int level = int(lod);
  return blend(bilinear(world, texture, level, uv), bilinear(world, texture, level + 1, uv),
               lod - float(level));
}

// Smooth noise about 0.5.
INLINE float noise(const World& world, const Look& look, int level, Vec2 uv) {
  return bilinear(world, look.noise_texture, level, uv).alpha;
}

struct Finish {
  Vec3 albedo, emission;
  Vec3 slope;    // what bump mapping adds to the normal
  float cavity;  // height over the mean around, so negative in a groove
  float gloss;
};

INLINE Finish blend(const Finish& a, const Finish& b, float t) {
  return {lerp(a.albedo, b.albedo, t), lerp(a.emission, b.emission, t), lerp(a.slope, b.slope, t),
          lerp(a.cavity, b.cavity, t), lerp(a.gloss, b.gloss, t)};
}

struct Surface : Finish {
  Vec3 position, normal;
  Vec3 face;        // the triangle's own normal, which faces the ray
  Vec3 hemisphere;  // the axis about which light is gathered
};

// Secondary rays need no filtering, and no bump.
enum class Detail { kCoarse, kFine };

struct Coordinates {
  Vec2 uv;
  float lod;
  Vec3 tangent, bitangent;
};

INLINE Finish evaluate(const World& world, const Look& look, const Material& material,
                       Coordinates at, Detail detail) {
  Finish finish{};
  finish.gloss = material.gloss;
  Vec3 colour = grey(1);
  if (const int texture = material.texture; texture >= 0) {
    const bool fine = detail == Detail::kFine;
    Vec2 uv = at.uv;
    if (const float cells = material.blocky; cells > 0 && at.lod < 2) {
      uv = Vec2{floorf(uv.x * cells) + .5f, floorf(uv.y * cells) + .5f} * (1 / cells);
    }
    const Texel value =
        fine ? trilinear(world, texture, at.lod, uv)
             : nearest(world, texture, int(clamp(at.lod + .5f, 0, kCoarsestLevel)), uv);
    colour = value.rgb * value.rgb;
    if (fine && material.bump > 0) {
      const float lod = max(at.lod, 0), step = exp2f(lod) / kTextureSide;
      const auto rise = [&](Vec2 by) {
        return trilinear(world, texture, lod, uv + by).alpha -
               trilinear(world, texture, lod, uv - by).alpha;
      };
      const Vec3 gradient = at.tangent * rise({step, 0}) + at.bitangent * rise({0, step});
      finish.slope = gradient * (-1.8f * material.bump * exp2f(-.6f * lod));
      finish.cavity = material.bump * (value.alpha - trilinear(world, texture, lod + 3, uv).alpha);
    }
    if (fine && material.blotches > 0) {
      colour = colour * (1 + 2.5f * material.blotches * (noise(world, look, 1, uv * .07f) - .5f));
    }
  }
  const float glow = saturate((largest(colour) - material.emission_threshold) * 5);
  colour = lerp(grey(luma(colour)), colour, material.saturation) * material.tint;
  finish.albedo = min(max(colour, grey(.004f)), grey(.92f));
  finish.emission = finish.albedo * (material.emission * glow);
  return finish;
}

// Projects the texture along the world's axis that is nearest to the normal.
INLINE Coordinates box_mapping(const Surface& surface, float scale, float lod) {
  const float x = fabsf(surface.face.x), y = fabsf(surface.face.y), z = fabsf(surface.face.z);
  const bool level = y >= x && y >= z;
  const Vec3 tangent = level || z > x ? Vec3{1, 0, 0} : Vec3{0, 0, 1};
  const Vec3 bitangent = level ? Vec3{0, 0, 1} : Vec3{0, -1, 0};
  const Vec2 uv{dot(surface.position, tangent), dot(surface.position, bitangent)};
  return {uv * scale, lod + log2f(scale), tangent, bitangent};
}

// Lays rock on slopes and in patches, and the road, over the soil that `surface` has.
INLINE Finish cover_terrain(const World& world, const Look& look, const Material* layers,
                            const Surface& surface, float from_road, float lod, Detail detail) {
  const float patch = noise(world, look, 0, Vec2{surface.position.x, surface.position.z} * .011f);
  const float road = saturate((layers[0].road_width - fabsf(from_road)) * 2500);
  const float rock = saturate((.8f - surface.normal.y) * 7 + (patch - .55f) * 5);
  if (road == 0 && rock == 0) return surface;
  const Material& cover = layers[road > 0 ? 2 : 1];
  Coordinates at = box_mapping(surface, cover.scale, lod);
  if (road > 0) at.uv.x = from_road / layers[0].road_width * .5f + .5f;
  return blend(surface, evaluate(world, look, cover, at, detail), road > 0 ? road : rock);
}

// Gives a model's plain parts other colours from one instance to the next.
INLINE Vec3 recolour(Vec3 albedo, int part, float seed) {
  Random random{uint32_t(part) * 7919u + uint32_t(seed * 1e6f)};
  const Vec3 tint{random.next(), random.next(), random.next()};
  return random.next() < .6f ? lerp(albedo, tint * tint * .8f, random.next()) : albedo;
}

INLINE Vec3 normal_to_world(const Instance& instance, Vec3 n) {
  const Vec3* rows = instance.to_mesh;
  return normalize(rows[0] * n.x + rows[1] * n.y + rows[2] * n.z);
}

// `footprint` is the width, in metres, over which textures are averaged.
OUTLINED Surface surface_at(const World& world, const Look& look, Ray ray, Hit hit, float footprint,
                            Detail detail) {
  const Instance& instance = world.instances[hit.instance];
  const Triangle& triangle = world.triangles[hit.triangle];
  const Attributes& attributes = world.attributes[hit.triangle];
  Surface surface;
  surface.position = ray.origin + ray.direction * hit.distance;
  surface.face = normal_to_world(instance, cross(triangle.edges[0], triangle.edges[1]));
  surface.normal = normal_to_world(instance, interpolate(attributes.normals, hit.barycentric));
  if (dot(surface.face, ray.direction) > 0) surface.face = -surface.face;
  // Foliage's normals point out of its crown, from whichever side a card is seen.
  if (!triangle.cutout && dot(surface.normal, surface.face) < 0) surface.normal = -surface.normal;
  surface.hemisphere =
      triangle.cutout ? normalize(surface.normal + surface.face * .7f) : surface.normal;

  const bool own = triangle.material >= 0 && instance.recolour >= 0;
  const Material* material = own ? world.model_materials + triangle.material
                                 : world.materials + instance.material + material_slot(triangle);
  const Vec2 uv = interpolate(attributes.uv, hit.barycentric);
  const float facing = max(-dot(surface.face, ray.direction), .03f);
  const float lod =
      log2f(footprint * kTextureSide) - look.grazing_blur * log2f(facing) + look.mip_bias;
  const Coordinates at =
      material->mapping == Mapping::kUv
          ? Coordinates{uv, lod + log2f(attributes.uv_density / instance.scale + 1e-6f), {}, {}}
          : box_mapping(surface, material->scale, lod);
  Finish& finish = surface;
  finish = evaluate(world, look, *material, at, detail);
  if (material->mapping == Mapping::kTerrain) {
    finish = cover_terrain(world, look, material, surface, uv.x, lod, detail);
  } else if (own && material->texture < 0 && instance.recolour > 0) {
    finish.albedo = recolour(finish.albedo, triangle.material, instance.recolour);
  }
  return surface;
}

}  // namespace relume::tracer
