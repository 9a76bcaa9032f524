// The tracer's entry points on an NVIDIA GPU. Each returns null, or CUDA's words for its error.
#include <utility>

#include "render.h"

namespace relume::tracer {

constexpr int kTileWidth = 8, kTileHeight = 16, kThreads = kTileWidth * kTileHeight;

template <class Pass>
INLINE void this_pixel(const Frame& frame, Pass pass) {
  const int x = blockIdx.x * kTileWidth + threadIdx.x, y = blockIdx.y * kTileHeight + threadIdx.y;
  if (x < frame.width && y < frame.height) pass(x, y);
}

// As grid constants, the records are passed on by reference without a copy for each thread.
__global__ void __launch_bounds__(kThreads, 5)
    gather_kernel(const __grid_constant__ World world, const __grid_constant__ Camera camera,
                  const __grid_constant__ Look look, const __grid_constant__ Frame frame) {
  this_pixel(frame, [&](int x, int y) { gather(world, camera, look, frame, x, y); });
}

__global__ void denoise_kernel(const __grid_constant__ Frame frame, int step) {
  this_pixel(frame, [&](int x, int y) { denoise(frame, step, x, y); });
}

__global__ void __launch_bounds__(kThreads, 5)
    resolve_kernel(const __grid_constant__ World world, const __grid_constant__ Camera camera,
                   const __grid_constant__ Look look, const __grid_constant__ Frame frame) {
  this_pixel(frame, [&](int x, int y) { resolve(world, camera, look, frame, x, y); });
}

static const char* describe(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Whether the driver can load these kernels.
EXPORT const char* relume_check(int device) {
  if (const char* error = describe(cudaSetDevice(device))) return error;
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, gather_kernel));
}

// The records are in the host's memory, and what they point to is in the device's.
EXPORT const char* relume_render(const World* world, const Camera* camera, const Look* look,
                                 const Frame* buffers, int device, cudaStream_t stream) {
  if (const char* error = describe(cudaSetDevice(device))) return error;
  Frame frame = *buffers;
  const dim3 tile(kTileWidth, kTileHeight);
  const dim3 grid((frame.width + tile.x - 1) / tile.x, (frame.height + tile.y - 1) / tile.y);
  gather_kernel<<<grid, tile, 0, stream>>>(*world, *camera, *look, frame);
  for (int step = 1; step <= kWidestStep; step *= 2) {
    denoise_kernel<<<grid, tile, 0, stream>>>(frame, step);
    std::swap(frame.light, frame.spare_light);
  }
  resolve_kernel<<<grid, tile, 0, stream>>>(*world, *camera, *look, frame);
  return describe(cudaGetLastError());
}

}  // namespace relume::tracer
