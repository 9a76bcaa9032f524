// NumPy arrays as the module takes them. Shapes are checked here, since kernels trust theirs.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "types.h"

namespace relume {

namespace nb = nanobind;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Input = Array<const float>;
using Output = Array<float>;

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("Native kernels got a wrong ") + what);
}

template <class A>
auto* shaped(const A& array, std::initializer_list<Index> shape, const char* name) {
  require(array.ndim() == shape.size(), name);
  size_t axis = 0;
  for (const Index length : shape) require(Index(array.shape(axis++)) == length, name);
  return array.data();
}

inline const float* shaped(const std::optional<Input>& array, std::initializer_list<Index> shape,
                           const char* name) {
  return array ? shaped(*array, shape, name) : nullptr;
}

}  // namespace relume
