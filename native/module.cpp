#include "common/arrays.h"
#include "common/thread_pool.h"

namespace relume {
void bind_renderer(nb::module_& module);
void bind_passes(nb::module_& module);
void bind_guided_filter(nb::module_& module);
void bind_upscaler(nb::module_& module);
}  // namespace relume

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
  nb::class_<ThreadPool>(module, "Pool").def("__init__", [](ThreadPool* pool, int threads) {
    require(threads > 0, "number of threads");
    new (pool) ThreadPool(threads, check_signals);
  });
  bind_renderer(module);
  bind_passes(module);
  bind_guided_filter(module);
  bind_upscaler(module);
}
