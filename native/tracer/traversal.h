// Casting a ray through the two-level BVH: instances on top, and each mesh's triangles below.
#pragma once

#include "records.h"

namespace relume::tracer {

struct Ray {
  Vec3 origin, direction;
};

struct Texel {
  Vec3 rgb;
  float alpha;
};

INLINE Texel texel(const World& world, int texture, int level, int x, int y) {
  const int side = kTextureSide >> level;
  const int start = (kTextureSide * kTextureSide - side * side) / 3 * 4;
  const int place = start + (y & (side - 1)) * side + (x & (side - 1));
  const uint32_t bits = world.texels[size_t(texture) * kTexels + place];
  const Vec3 rgb{float(bits & 255), float(bits >> 8 & 255), float(bits >> 16 & 255)};
  return {rgb * (1 / 255.f), float(bits >> 24) * (1 / 255.f)};
}

INLINE Texel nearest(const World& world, int texture, int level, Vec2 uv) {
  const Vec2 at = uv * float(kTextureSide >> level);
  return texel(world, texture, level, int(at.x), int(at.y));
}

INLINE Ray primary_ray(const Camera& camera, Vec2 pixel) {
  const Vec2 at = pixel - camera.centre;
  const Vec3 through = camera.forward * camera.focal + camera.right * at.x + camera.down * at.y;
  return {camera.eye, normalize(through)};
}

// A ray, readied for the slab test.
struct Slabs {
  Vec3 inverse, offset;

  INLINE explicit Slabs(Ray ray) {
    inverse = {reciprocal(ray.direction.x), reciprocal(ray.direction.y),
               reciprocal(ray.direction.z)};
    offset = -ray.origin * inverse;
  }

  static INLINE float reciprocal(float x) { return 1 / (fabsf(x) < 1e-9f ? 1e-9f : x); }

  // The distance at which it enters the node's box, or kHuge.
  INLINE float entry(const Node& node, float limit) const {
    const Vec3 a = node.low * inverse + offset, b = node.high * inverse + offset;
    const float enters = max(largest(min(a, b)), 0), leaves = min(smallest(max(a, b)), limit);
    return enters <= leaves * 1.00001f ? enters : kHuge;
  }
};

INLINE Vec3 to_mesh(const Instance& instance, Vec3 v) {
  return {dot(instance.to_mesh[0], v), dot(instance.to_mesh[1], v), dot(instance.to_mesh[2], v)};
}

// Which of its instance's materials a triangle takes, if it does not keep its own.
INLINE int material_slot(const Triangle& triangle) {
  return triangle.material < 0 ? -1 - triangle.material : triangle.material % 3;
}

// The Moeller-Trumbore test, and then the alpha test. Replaces `hit` if this one is nearer.
INLINE bool intersect(const World& world, Ray ray, int index, int instance, Hit& hit) {
  const Triangle triangle = world.triangles[index];
  const Vec3 from_corner = ray.origin - triangle.corner;
  const Vec3 p = cross(ray.direction, triangle.edges[1]), q = cross(from_corner, triangle.edges[0]);
  const float scale = 1 / dot(triangle.edges[0], p), distance = dot(triangle.edges[1], q) * scale;
  const Vec2 at = Vec2{dot(from_corner, p), dot(ray.direction, q)} * scale;
  const bool inside = at.x >= -1e-6f && at.y >= -1e-6f && at.x + at.y <= 1.000001f;
  if (!(inside && distance > 0 && distance < hit.distance)) return false;
  if (triangle.cutout) {
    const int material = world.instances[instance].material + material_slot(triangle);
    const Vec2 uv = interpolate(world.attributes[index].uv, at);
    if (nearest(world, world.materials[material].texture, 0, uv).alpha < .5f) return false;
  }
  hit = {distance, at, index, instance};
  return true;
}

enum class Find { kClosest, kAny };

// A miss has a triangle of -1, at `limit`. One loop walks both levels, so that a GPU's threads
// stay together.
OUTLINED Hit cast(const World& world, Ray world_ray, float limit, Find find = Find::kClosest) {
  constexpr int kStackSize = 64, kBackToTop = -1;
  Hit hit{limit, {0, 0}, -1, -1};
  int stack[kStackSize], waiting = 0, node = 0, instance = -1;
  Ray ray = world_ray;
  Slabs slabs(ray);
  const Node* nodes = world.top_nodes;
  for (;;) {
    int first = nodes[node].first, count = nodes[node].count;
    while (!count) {
      const Node left = nodes[first], right = nodes[first + 1];
      const float a = slabs.entry(left, hit.distance), b = slabs.entry(right, hit.distance);
      if (min(a, b) >= kHuge) break;
      const bool left_first = a <= b;
      if (max(a, b) < kHuge && waiting < kStackSize - 2) stack[waiting++] = first + left_first;
      first = left_first ? left.first : right.first;
      count = left_first ? left.count : right.count;
    }
    if (count && instance < 0) {
      instance = first;
      const Instance entered = world.instances[instance];
      ray = {to_mesh(entered, ray.origin) + entered.offset, to_mesh(entered, ray.direction)};
      slabs = Slabs(ray);
      stack[waiting++] = kBackToTop;
      nodes = world.nodes;
      node = entered.root;
      continue;
    }
    for (int index = first; index < first + count; index++) {
      if (intersect(world, ray, index, instance, hit) && find == Find::kAny) return hit;
    }
    for (;;) {
      if (!waiting) return hit;
      node = stack[--waiting];
      if (node != kBackToTop) break;
      instance = -1;
      nodes = world.top_nodes;
      ray = world_ray;
      slabs = Slabs(ray);
    }
  }
}

}  // namespace relume::tracer
