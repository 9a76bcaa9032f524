#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "product.h"

namespace relume::exact {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Matrices = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

template <class R, class Code = const typename R::Code>
void accumulate(const Matrices<Code>& a, const Matrices<Code>& b, const Matrices<uint16_t>& c) {
  const size_t count = a.shape(0), rows = a.shape(1), depth = a.shape(2), columns = b.shape(2);
  if (b.shape(0) != count || b.shape(1) != depth || c.shape(0) != count || c.shape(1) != rows ||
      c.shape(2) != columns)
    throw std::invalid_argument("The exact product got shapes that do not fit together");
  Product<R> product(rows, depth, columns);
  for (size_t i = 0; i < count; ++i)
    product(a.data() + i * rows * depth, b.data() + i * depth * columns,
            c.data() + i * rows * columns);
}

template <class R>
void bind(nb::module_& module, const char* name) {
  module.def(name, accumulate<R>, "a"_a.noconvert(), "b"_a.noconvert(), "c"_a.noconvert(),
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace relume::exact

NB_MODULE(_exact, module) {
  using namespace relume::exact;
  bind<AdaE4m3>(module, "ada");
  bind<AdaHalf>(module, "ada");
  bind<BlackwellE4m3>(module, "blackwell");
  bind<BlackwellHalf>(module, "blackwell");
}
