#include "arrays.h"
#include "pool.h"

namespace relume {
void bind_guided(nb::module_& module);
}

namespace {

// Lets Python run its signal handlers, so that Ctrl-C stops a long block.
void check_signals() {
  const nanobind::gil_scoped_acquire locked;
  if (PyErr_CheckSignals()) throw nanobind::python_error();
}

}  // namespace

NB_MODULE(_kernels, module) {
  using namespace relume;
  // Engines held by module globals are still alive at exit, which is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::class_<Pool>(module, "Pool").def("__init__", [](Pool* pool, int threads) {
    require(threads > 0, "number of threads");
    new (pool) Pool(threads, check_signals);
  });
  bind_network(module);
  bind_pixels(module);
  bind_guided(module);
  bind_upscaler(module);
}
