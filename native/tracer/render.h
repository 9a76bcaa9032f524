// The passes that draw a view twice: as a game would, and with traced light. Each does one pixel.
// Light is traced once a pixel and denoised; all else is shaded at each of the pixel's samples.
#pragma once

#include "shading.h"

namespace relume::tracer {

// The reaches of occlusion, as shares of the screen's height, so that all sizes look alike.
constexpr float kNearReach = .045f, kFarReach = .27f;
constexpr float kMirrorGloss = .5f;  // what is glossier reflects
constexpr int kWidestStep = 8;       // of the a-trous filter

// The first channel of each AOV. `Aovs` in training/scenes/post.py describes them.
enum Plane {
  kGame = 0,
  kRich = 3,
  kNormal = 6,
  kAlbedo = 9,
  kEmission = 12,
  kCoverage = 15,
  kOpenness = 16,
  kDistance = 17
};

INLINE Vec2 sample_position(const Frame& frame, int x, int y, int sample) {
  const Vec2 within{float(sample % frame.samples) + .5f, float(sample / frame.samples) + .5f};
  return Vec2{float(x), float(y)} + within * (1 / float(frame.samples));
}

INLINE Vec3 above(Vec3 direction, Vec3 face) {
  return dot(direction, face) < 0 ? reflect(direction, face) : direction;
}

// Cosine-weighted about `axis`, from one of a spiral's strata.
INLINE Vec3 stratified_direction(Vec3 axis, int stratum, int strata, Random& random) {
  const float y = 2 * (float(stratum) + random.next()) / float(strata) - 1;
  const float angle = kTau * (float(stratum) * .618f + .3f * random.next());
  const float radius = sqrtf(max(1 - y * y, 0));
  return normalize(axis + Vec3{radius * cosf(angle), y, radius * sinf(angle)} * .999f);
}

// The light that leaves a surface, if it sees so much of the sun.
INLINE Vec3 outgoing(const Look& look, const Surface& surface, float sun) {
  const Vec3 direct = look.sun_colour * (sun_facing(look, surface.normal) * sun);
  return surface.albedo * (fill_light(look, surface.position, surface.normal) + direct);
}

// Fills the G-buffer from the pixel's first sample, and traces noisy light there.
INLINE void gather(const World& world, const Camera& camera, const Look& look, const Frame& frame,
                   int x, int y) {
  const size_t pixel = size_t(y) * frame.width + x;
  const Ray view = primary_ray(camera, sample_position(frame, x, y, 0));
  const Hit first = frame.hits[pixel] = cast(world, view, kSkyDistance);
  TracedLight light{1, 1, 1, {}, {}};
  frame.gbuffer[pixel] = {};
  frame.light[pixel] = light;
  if (first.triangle < 0) return;

  Random random = seeded(uint32_t(pixel), uint32_t(look.seed));
  const float footprint = first.distance / camera.focal, screen = camera.lines * footprint;
  const float reach = kFarReach * screen, share = 1 / float(frame.rays);
  const Surface surface = surface_at(world, look, view, first, footprint, Detail::kCoarse);
  const Vec3 origin = lifted(surface, footprint);

  for (int i = 0; i < frame.rays; i++) {
    const int stratum = (y % 3 * 3 + x % 3) * frame.rays + i;  // 3x3 pixels share a hemisphere
    const Vec3 out = stratified_direction(surface.hemisphere, stratum, 9 * frame.rays, random);
    const Ray ray{origin, above(out, surface.face)};
    const Hit hit = cast(world, ray, reach);
    if (hit.triangle < 0) continue;
    const float nearness = 1 - hit.distance / reach;
    const float blocked = .4f * expf(-hit.distance / (kNearReach * screen)) + .6f * nearness;
    const Surface other = surface_at(world, look, ray, hit, footprint * 16, Detail::kCoarse);
    const Vec3 bounced = outgoing(look, other, look.shadows > 0 ? .45f : .8f) * (blocked * .55f);
    light.openness -= blocked * share;
    light.bounce += (bounced + other.emission * nearness) * share;
  }

  if (look.shadows > 0 && look.penumbra > 0) {
    light.sun = sees(world, origin, normalize(look.sun + random.on_sphere() * look.penumbra));
  }

  // Contact shadow comes from above more than from the sun, which a frame without shadows hides.
  const Vec3 up = normalize(look.sun * .5f + Vec3{0, 1, 0} + random.on_sphere() * .5f);
  if (dot(surface.face, up) > 0) {
    const Hit hit = cast(world, {origin, up}, .5f * reach, Find::kAny);
    if (hit.triangle >= 0) light.contact = 1 - saturate(1.5f - 3 * hit.distance / reach);
  }

  if (surface.gloss > kMirrorGloss) {
    const Vec3 scatter = random.on_sphere() * (.3f - .24f * surface.gloss);
    const Vec3 out = normalize(reflect(view.direction, surface.normal) + scatter);
    const Ray ray{origin, above(out, surface.face)};
    const Hit hit = cast(world, ray, 3 * reach);
    light.reflection = lerp(look.sky.horizon, look.sky.zenith, saturate(2 * ray.direction.y));
    if (hit.triangle >= 0) {
      const Surface other = surface_at(world, look, ray, hit, footprint * 12, Detail::kCoarse);
      light.reflection = outgoing(look, other, .6f) + other.emission * 2;
    }
  }
  frame.gbuffer[pixel] = {surface.position, surface.hemisphere, footprint};
  frame.light[pixel] = light;
}

INLINE void accumulate(TracedLight& sum, const TracedLight& light, float weight) {
  sum.openness += light.openness * weight;
  sum.sun += light.sun * weight;
  sum.contact += light.contact * weight;
  sum.bounce += light.bounce * weight;
  sum.reflection += light.reflection * weight;
}

// One 3x3 pass of the edge-avoiding a-trous filter, from `light` to `spare_light`. The first pass
// is a box, which joins the strata.
INLINE void denoise(const Frame& frame, int step, int x, int y) {
  const size_t pixel = size_t(y) * frame.width + x;
  const GBuffer centre = frame.gbuffer[pixel];
  if (centre.footprint == 0) {
    frame.spare_light[pixel] = frame.light[pixel];
    return;
  }
  const float tolerance = centre.footprint * (1.5f + .6f * float(step));
  TracedLight sum{};
  float total = 0;
  for (int j = -1; j <= 1; j++) {
    for (int i = -1; i <= 1; i++) {
      const int u = x + i * step, v = y + j * step;
      if (u < 0 || v < 0 || u >= frame.width || v >= frame.height) continue;
      const size_t tap = size_t(v) * frame.width + u;
      const GBuffer& other = frame.gbuffer[tap];
      const float kernel = step == 1 || tap == pixel ? 1 : i && j ? .45f : .7f;
      float alike = square(square(square(saturate(dot(centre.normal, other.normal)))));
      if (step == 1 && other.footprint > 0) alike += .1f;
      const float off_plane = dot(other.position - centre.position, centre.normal) / tolerance;
      const float weight = kernel * alike / square(1 + square(off_plane));
      accumulate(sum, frame.light[tap], weight);
      total += weight;
    }
  }
  TracedLight mean{};
  accumulate(mean, sum, 1 / max(total, 1e-20f));
  frame.spare_light[pixel] = mean;
}

// The point under traced light, with deeper bump, reflections and stronger highlights.
INLINE Vec3 rich_shading(const Look& look, const Point& point, const TracedLight& traced) {
  const Surface& surface = point.surface;
  const Vec3 normal = shading_normal(look, surface, .25f + look.bump);
  const float occlusion = powf(traced.openness, 2.6f + .5f * look.baked_occlusion);
  const float sun = 1.33f * sqrtf(occlusion) * lerp(.25f, 1.f, traced.contact);
  const float fill = 1.36f * occlusion * lerp(.55f, 1.f, traced.contact);
  const Vec3 light =
      sun_light(look, point, normal) * sun + fill_light(look, surface.position, normal) * fill;
  const float relief = expf(clamp(.6f * surface.cavity, -.4f, .1f)) * (1 + .3f * normal.y);
  const Vec3 diffuse = surface.albedo * (light * relief + traced.bounce) * point.patches;

  const float grazing = square(square(1 - saturate(-dot(normal, point.view))));
  const float fresnel = surface.gloss > kMirrorGloss ? surface.gloss * (.015f + .4f * grazing) : 0;
  const float shine = (.15f + 1.6f * look.specular) * highlight(look, surface, normal, point.view);
  const Vec3 colour = lerp(diffuse, traced.reflection * sqrtf(traced.openness), fresnel) +
                      surface.emission + look.sun_colour * (shine * point.sun);
  return lerp(look.fog_colour, colour, point.clarity);
}

// Shades the pixel's samples, and writes their means.
INLINE void resolve(const World& world, const Camera& camera, const Look& look, const Frame& frame,
                    int x, int y) {
  const size_t area = size_t(frame.width) * frame.height, pixel = size_t(y) * frame.width + x;
  TracedLight traced = frame.light[pixel];
  traced.openness = max(traced.openness, .02f);
  const float baked = powf(traced.openness, look.baked_occlusion);
  const int samples = frame.samples * frame.samples;
  Vec3 game{}, rich{}, normal{}, albedo{}, emission{};
  float coverage = 0;
  for (int sample = 0; sample < samples; sample++) {
    const Ray ray = primary_ray(camera, sample_position(frame, x, y, sample));
    const Hit hit = sample ? cast(world, ray, kSkyDistance) : frame.hits[pixel];
    if (hit.triangle < 0) {
      const Vec3 sky = sky_colour(world, look, ray.direction);
      game += sky;
      rich += sky;
      continue;
    }
    const Point point = point_at(world, camera, look, ray, hit, traced.sun);
    const Sample plain = game_shading(look, point, baked);
    const Vec3 axis = point.surface.hemisphere;
    game += plain.diffuse + plain.emission + plain.rest;
    rich += rich_shading(look, point, traced);
    normal += {dot(axis, camera.right), dot(axis, camera.down), dot(axis, camera.forward)};
    albedo += point.surface.albedo * point.clarity;
    emission += plain.emission;
    coverage += point.clarity;
  }
  float* out = frame.aovs + pixel;
  const float share = 1 / float(samples);
  const auto store = [&](Plane plane, Vec3 sum) {
    out[plane * area] = sum.x * share;
    out[(plane + 1) * area] = sum.y * share;
    out[(plane + 2) * area] = sum.z * share;
  };
  store(kGame, game);
  store(kRich, rich);
  store(kNormal, normal);
  store(kAlbedo, albedo);
  store(kEmission, emission);
  out[kCoverage * area] = coverage * share;
  out[kOpenness * area] = traced.openness;
  out[kDistance * area] = frame.hits[pixel].distance;
}

}  // namespace relume::tracer
