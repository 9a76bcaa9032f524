// Arithmetic that the CPU's compiler and nvcc both take.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define OUTLINED __device__ __noinline__  // keeps a kernel's registers few
#else
#define INLINE inline
#define OUTLINED inline
#endif

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace relume::tracer {

constexpr float kTau = 6.2831853f, kHuge = 1e30f;

#ifdef __CUDACC__
INLINE float min(float a, float b) { return fminf(a, b); }
INLINE float max(float a, float b) { return fmaxf(a, b); }
#else  // where fminf is a call
INLINE float min(float a, float b) { return b < a ? b : a; }
INLINE float max(float a, float b) { return a < b ? b : a; }
#endif
INLINE float clamp(float x, float low, float high) { return min(max(low, x), high); }  // NaN: low
INLINE float saturate(float x) { return clamp(x, 0, 1); }
INLINE float square(float x) { return x * x; }
INLINE int floor_to_int(float x) { return int(x) - (x < float(int(x))); }  // SSE2 has no floor

struct Vec2 {
  float x, y;
};
INLINE Vec2 operator+(Vec2 a, Vec2 b) { return {a.x + b.x, a.y + b.y}; }
INLINE Vec2 operator-(Vec2 a, Vec2 b) { return {a.x - b.x, a.y - b.y}; }
INLINE Vec2 operator*(Vec2 a, float s) { return {a.x * s, a.y * s}; }

struct Vec3 {
  float x, y, z;
};
INLINE Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
INLINE Vec3 operator-(Vec3 a) { return {-a.x, -a.y, -a.z}; }
INLINE Vec3 operator*(Vec3 a, Vec3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
INLINE Vec3 operator*(Vec3 a, float s) { return {a.x * s, a.y * s, a.z * s}; }
INLINE void operator+=(Vec3& a, Vec3 b) { a = a + b; }
INLINE Vec3 grey(float s) { return {s, s, s}; }
INLINE Vec3 min(Vec3 a, Vec3 b) { return {min(a.x, b.x), min(a.y, b.y), min(a.z, b.z)}; }
INLINE Vec3 max(Vec3 a, Vec3 b) { return {max(a.x, b.x), max(a.y, b.y), max(a.z, b.z)}; }
INLINE float smallest(Vec3 a) { return min(min(a.x, a.y), a.z); }
INLINE float largest(Vec3 a) { return max(max(a.x, a.y), a.z); }
INLINE float dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE Vec3 cross(Vec3 a, Vec3 b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
INLINE Vec3 normalize(Vec3 a) { return a * (1 / sqrtf(dot(a, a) + 1e-30f)); }
INLINE Vec3 reflect(Vec3 a, Vec3 normal) { return a - normal * (2 * dot(a, normal)); }
INLINE float luma(Vec3 rgb) { return dot(rgb, {.2126f, .7152f, .0722f}); }

template <class T>
INLINE T lerp(T a, T b, float t) {
  return a + (b - a) * t;
}

// At the barycentric coordinates of the second and third corner.
template <class T>
INLINE T interpolate(const T (&corners)[3], Vec2 at) {
  return corners[0] + (corners[1] - corners[0]) * at.x + (corners[2] - corners[0]) * at.y;
}

// The PCG hash, as a stream of numbers in 0..1.
struct Random {
  uint32_t state;

  INLINE float next() {
    state = state * 747796405u + 2891336453u;
    const uint32_t word = ((state >> ((state >> 28) + 4)) ^ state) * 277803737u;
    return float((word >> 22) ^ word) * 0x1p-32f;
  }

  INLINE Vec3 on_sphere() {
    const float angle = kTau * next(), z = 2 * next() - 1, radius = sqrtf(max(1 - z * z, 0));
    return {radius * cosf(angle), radius * sinf(angle), z};
  }
};

INLINE Random seeded(uint32_t a, uint32_t b) {
  Random random{a * 9781u + b * 6271u};
  random.next();
  return random;
}

}  // namespace relume::tracer
