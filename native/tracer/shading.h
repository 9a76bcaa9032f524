// A game's shading: the sky, direct and ambient light, highlights and fog.
#pragma once

#include "surface.h"

namespace relume::tracer {

constexpr float kShadowDistance = 300;

INLINE Vec3 add_clouds(const World& world, const Look& look, Vec3 direction, Vec3 colour) {
  const float height = fabsf(direction.y), spread = .13f / (height + .17f);
  const Vec2 uv{direction.x * spread + float(look.seed) * .0137f, direction.z * spread};
  const float density = .7f * noise(world, look, 0, uv) + .3f * noise(world, look, 0, uv * 4);
  const float sunward = noise(world, look, 1, uv + Vec2{look.sun.x, look.sun.z} * .015f);
  const float shading = 1.3f + 3 * (density - sunward) - 1.5f * saturate(density - .55f);
  const float cover = saturate((density - 1 + look.sky.clouds) * 6) * saturate(height * 12);
  return lerp(colour, lerp(look.sky.horizon, look.sun_colour, .3f) * shading, cover);
}

// A painted backdrop: rows of round hills that fade downward, over one flat colour.
INLINE Vec3 add_cartoon(const Look& look, float bearing, float y, Vec3 colour) {
  for (float row = 0; row < 4; row++) {
    const float humps = fabsf(sinf(bearing * (90 - 14 * row) + float(look.seed) + row * 2));
    const float top = .08f - .07f * row + .07f * humps + .02f * sinf(bearing * 31 + row);
    const float mist = saturate((top - y) * look.sky.cartoon + .25f - .06f * row);
    if (y < top) colour = lerp(look.sky.backdrop, look.sky.horizon * 1.3f, mist);
  }
  return lerp(colour, look.sky.backdrop, saturate((-.15f - y) * 8));
}

OUTLINED Vec3 sky_colour(const World& world, const Look& look, Vec3 direction) {
  const Sky& sky = look.sky;
  const float y = direction.y, bearing = atan2f(direction.x, direction.z) / kTau;
  Vec3 colour = lerp(sky.horizon, sky.zenith, 1 - expf(-3 * fabsf(y)));
  colour = add_clouds(world, look, direction, colour);
  const float sunward = max(dot(direction, look.sun), 0);
  colour += look.sun_colour * (.12f * powf(sunward, 12) + 3 * saturate((sunward - .9992f) * 4000));
  if (sky.stars > 0) {
    const float draw = seeded(uint32_t(int(bearing * 3000)), uint32_t(int(y * 500))).next();
    colour += grey(sky.stars * saturate((draw - .996f) * 250));
  }
  if (sky.hills > 0 &&
      y < sky.hills * (noise(world, look, 0, {bearing * 2, float(look.seed) * .031f}) - .25f)) {
    const float shading = 2 * noise(world, look, 0, {bearing * 14, y * 2});
    colour = lerp(sky.horizon, look.ambient_down * shading, .6f);
  }
  if (sky.cartoon > 0) colour = add_cartoon(look, bearing, y, colour);
  return max(colour, grey(0));
}

// Ambient light and the lamps, none of which casts a shadow.
INLINE Vec3 fill_light(const Look& look, Vec3 position, Vec3 normal) {
  Vec3 light = lerp(look.ambient_down, look.ambient_up, .5f + .5f * normal.y);
  for (int i = 0; i < look.lamp_count; i++) {
    const Lamp& lamp = look.lamps[i];
    const Vec3 offset = lamp.position - position;
    const float squared = dot(offset, offset), falloff = 1 / (1 + squared / square(lamp.reach));
    const float facing = saturate(.2f + .8f * dot(offset, normal) / sqrtf(squared + 1e-6f));
    light += lamp.colour * (square(falloff) * facing);
  }
  return light;
}

INLINE float sun_facing(const Look& look, Vec3 normal) {
  return saturate((dot(normal, look.sun) + look.wrap) / (1 + look.wrap));
}

INLINE Vec3 shading_normal(const Look& look, const Surface& surface, float bump) {
  return normalize(lerp(surface.normal, surface.face, look.flat) + surface.slope * bump);
}

// Blinn-Phong.
INLINE float highlight(const Look& look, const Surface& surface, Vec3 normal, Vec3 view) {
  const float cosine = saturate(dot(normal, normalize(look.sun - view)));
  return surface.gloss * powf(cosine, 12 + 70 * surface.gloss);
}

// Where a secondary ray starts.
INLINE Vec3 lifted(const Surface& surface, float footprint) {
  return surface.position + surface.face * (1e-3f + .15f * footprint);
}

INLINE float sees(const World& world, Vec3 origin, Vec3 direction) {
  return cast(world, {origin, direction}, kShadowDistance, Find::kAny).triangle < 0 ? 1 : 0;
}

// What the game's image and the richer one share at a point.
struct Point {
  Surface surface;
  Vec3 view, normal;
  float sun;      // the share of it that the point sees
  float clarity;  // the share that fog lets through
  float patches;  // a light map's broad light and dark: not all that is dark is a corner
};

// `soft_sun` stands in for the shadow ray where shadows have a penumbra.
INLINE Point point_at(const World& world, const Camera& camera, const Look& look, Ray ray, Hit hit,
                      float soft_sun) {
  const float footprint = hit.distance / camera.focal;
  const Surface surface = surface_at(world, look, ray, hit, footprint, Detail::kFine);
  const Vec3 normal = shading_normal(look, surface, look.bump), at = surface.position;
  Point point{surface, ray.direction, normal, soft_sun, expf(-look.fog * hit.distance), 1};
  if (look.shadows > 0 && look.penumbra == 0 && sun_facing(look, normal) > 0) {
    point.sun = sees(world, lifted(surface, footprint), look.sun);
  }
  if (look.light_map > 0) {
    const Vec2 uv = Vec2{at.x + .6f * at.y, at.z - .7f * at.y} * .03f;
    point.patches = expf(look.light_map * 7 * (noise(world, look, 2, uv) - .5f));
  }
  return point;
}

INLINE Vec3 sun_light(const Look& look, const Point& point, Vec3 normal) {
  return look.sun_colour * (sun_facing(look, normal) * lerp(1.f, point.sun, look.shadows));
}

// `baked` is the game's own ambient occlusion.
INLINE Sample game_shading(const Look& look, const Point& point, float baked) {
  const Surface& surface = point.surface;
  const Vec3 reflectance = surface.albedo * (point.patches * point.clarity);
  const Vec3 light = sun_light(look, point, point.normal) * sqrtf(baked) +
                     fill_light(look, surface.position, point.normal) * baked;
  const float shine = look.specular * highlight(look, surface, point.normal, point.view);
  const Vec3 rest = lerp(look.fog_colour, look.sun_colour * (shine * point.sun), point.clarity);
  return {reflectance * light, surface.emission * point.clarity, rest, reflectance};
}

}  // namespace relume::tracer
