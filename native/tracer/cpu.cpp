// The tracer's entry points on the CPU. training/scenes/native.py calls them.
#include <iterator>
#include <utility>

#include "build.h"
#include "render.h"

namespace relume::tracer {

template <class Pass>
static void each_pixel(const Frame& frame, Pass pass) {
  for (int y = 0; y < frame.height; y++) {
    for (int x = 0; x < frame.width; x++) pass(x, y);
  }
}

EXPORT void relume_render(const World* world, const Camera* camera, const Look* look,
                          const Frame* buffers) {
  Frame frame = *buffers;
  each_pixel(frame, [&](int x, int y) { gather(*world, *camera, *look, frame, x, y); });
  for (int step = 1; step <= kWidestStep; step *= 2) {
    each_pixel(frame, [&](int x, int y) { denoise(frame, step, x, y); });
    std::swap(frame.light, frame.spare_light);
  }
  each_pixel(frame, [&](int x, int y) { resolve(*world, *camera, *look, frame, x, y); });
}

// What the camera sees at each point of its image.
EXPORT void relume_cast(const World* world, const Camera* camera, const Vec2* points, int count,
                        Hit* hits) {
  for (int i = 0; i < count; i++) {
    hits[i] = cast(*world, primary_ray(*camera, points[i]), kSkyDistance);
  }
}

// The game's image at each point, without what needs denoising: baked occlusion and penumbras.
EXPORT void relume_shade(const World* world, const Camera* camera, const Look* look,
                         const Vec2* points, int count, Sample* samples) {
  Look hard = *look;
  hard.penumbra = 0;
  for (int i = 0; i < count; i++) {
    const Ray ray = primary_ray(*camera, points[i]);
    const Hit hit = cast(*world, ray, kSkyDistance);
    samples[i] = hit.triangle < 0
                     ? Sample{{}, {}, sky_colour(*world, hard, ray.direction), {}}
                     : game_shading(hard, point_at(*world, *camera, hard, ray, hit, 1), 1);
  }
}

EXPORT int relume_build(const Box* boxes, int count, int leaf_size, Node* nodes, int32_t* order) {
  return build(boxes, count, leaf_size, nodes, order);
}

// Lets Python check that this build has its layouts. In the order of `SHARED` in records.py.
EXPORT int relume_record_size(int record) {
  constexpr size_t sizes[] = {
      sizeof(Node),    sizeof(Triangle),    sizeof(Attributes), sizeof(Instance), sizeof(Material),
      sizeof(Camera),  sizeof(Look),        sizeof(World),      sizeof(Hit),      sizeof(Sample),
      sizeof(GBuffer), sizeof(TracedLight), sizeof(Frame)};
  return size_t(record) < std::size(sizes) ? int(sizes[record]) : -1;
}

}  // namespace relume::tracer
