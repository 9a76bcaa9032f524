#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "gemm.h"

namespace relume::exact {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Matrices = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

template <class Code>
void accumulate(const Matrices<const Code>& a, const Matrices<const Code>& b,
                const Matrices<uint16_t>& c, bool blackwell, [[maybe_unused]] bool avx2) {
  const size_t count = a.shape(0), rows = a.shape(1), depth = a.shape(2), columns = b.shape(2);
  if (b.shape(0) != count || b.shape(1) != depth || c.shape(0) != count || c.shape(1) != rows ||
      c.shape(2) != columns)
    throw std::invalid_argument("The exact GEMM got shapes that do not fit together");
  const bool halves = sizeof(Code) == 2;
  const Job job{a.data(), b.data(), c.data(), count, rows, depth, columns, halves, blackwell};
#if defined(RELUME_X86)
  if (avx2) return avx2_gemm(job);
#endif
  portable_gemm(job);
}

template <class Code>
void bind(nb::module_& module) {
  module.def("accumulate", accumulate<Code>, "a"_a.noconvert(), "b"_a.noconvert(),
             "c"_a.noconvert(), "blackwell"_a, "avx2"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace relume::exact

NB_MODULE(_exact, module) {
  relume::exact::bind<uint8_t>(module);
  relume::exact::bind<uint16_t>(module);
}
