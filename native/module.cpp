#include "arrays.h"
#include "pool.h"

NB_MODULE(_kernels, module) {
  using namespace relume;
  // Engines held by module globals are still alive at exit, which is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::class_<Pool>(module, "Pool").def("__init__", [](Pool* pool, int threads) {
    require(threads > 0, "number of threads");
    new (pool) Pool(threads);
  });
  bind_network(module);
  bind_pixels(module);
}
