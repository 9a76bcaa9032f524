#include <nanobind/stl/vector.h>

#include "filters.h"
#include "network.h"

namespace relume::upscaler_backward {
namespace {

template <class... Extra>
void bind(nb::module_& module, const char* name, void (*operation)(const Call&, Extra...)) {
  module.def(name, [operation](const std::vector<Input>& inputs, const Output& result,
                               const std::vector<Output>& gradients, Extra... extra) {
    operation({inputs, result, gradients}, extra...);
  });
}

}  // namespace
}  // namespace relume::upscaler_backward

NB_MODULE(_upscaler_backward, module) {
  using namespace relume::upscaler_backward;
  bind(module, "activate", activate);
  bind(module, "attend", attend);
  bind(module, "gaussian", gaussian);
  bind(module, "catmull_rom", catmull_rom);
  bind(module, "reduce", reduce);
}
