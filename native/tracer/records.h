// What Python and the tracer hand each other. training/scenes/records.py has the same layouts, and
// says what each field means.
#pragma once

#include "vector.h"

namespace relume::tracer {

constexpr int kTextureSide = 256, kTexels = (4 * kTextureSide * kTextureSide - 1) / 3;
constexpr int kMostLamps = 8;
constexpr float kSkyDistance = 4000;

struct alignas(16) Node {
  Vec3 low;
  int32_t first;
  Vec3 high;
  int32_t count;
};

struct alignas(16) Triangle {
  Vec3 corner, edges[2];
  int32_t material, cutout, padding;
};

struct alignas(16) Attributes {
  Vec3 normals[3];
  Vec2 uv[3];
  float uv_density;
};

struct alignas(16) Instance {
  Vec3 to_mesh[3], offset;
  int32_t root, material;
  float scale, recolour;
};

enum class Mapping : int32_t { kUv, kBox, kTerrain };

struct Material {
  int32_t texture;
  Mapping mapping;
  float scale, bump;
  Vec3 tint;
  float saturation, gloss, emission, emission_threshold, blotches, road_width, blocky;
};

struct Camera {
  Vec3 eye, right, down, forward;
  Vec2 centre;
  float focal, lines;
};

struct Lamp {
  Vec3 position, colour;
  float reach;
};

struct Sky {
  Vec3 zenith, horizon, backdrop;
  float clouds, hills, stars, cartoon;
};

struct Look {
  Vec3 sun, sun_colour, ambient_up, ambient_down, fog_colour;
  float fog, shadows, penumbra, baked_occlusion, light_map, bump, specular, wrap, flat;
  float grazing_blur, mip_bias;
  int32_t noise_texture, seed, lamp_count;
  Sky sky;
  Lamp lamps[kMostLamps];
};

struct World {
  const Node* nodes;
  const Triangle* triangles;
  const Attributes* attributes;
  const Material* model_materials;
  const uint32_t* texels;
  const Node* top_nodes;
  const Instance* instances;
  const Material* materials;
};

struct Hit {
  float distance;
  Vec2 barycentric;
  int32_t triangle, instance;
};

struct Sample {
  Vec3 diffuse, emission, rest, reflectance;
};

struct GBuffer {
  Vec3 position, normal;
  float footprint;  // the pixel's width in metres; 0 for sky
};

// Traced with few rays, and denoised.
struct TracedLight {
  float openness, sun, contact;  // the shares that nothing blocks: all round, sunward, from above
  Vec3 bounce, reflection;
};

struct Frame {
  int32_t width, height, samples, rays;
  Hit* hits;
  GBuffer* gbuffer;
  TracedLight *light, *spare_light;
  float* aovs;
};

}  // namespace relume::tracer
