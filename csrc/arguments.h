// Python's arrays as the kernels' arguments. Whatever passes these checks lies within its buffer.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "calls.h"

namespace meshtwin {

namespace nb = nanobind;

using Output = nb::ndarray<uint8_t, nb::ndim<4>, nb::device::cpu>;
using Input = nb::ndarray<const uint8_t, nb::ndim<4>, nb::device::cpu>;
using Indices = nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const uint32_t, nb::shape<65536>, nb::c_contig, nb::device::cpu>;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("meshtwin's core needs ") + what);
}

template <class Array>
Packed packed(const Array& array) {
  const auto format = Format(array.shape(3));
  require(array.shape(3) <= 128 &&
              (format == Format::F32 || format == Format::BF16 || format == Format::BF8 || format == Format::BF4),
          "segments of 128, 64, 34 or 18 bytes");
  require(array.size() == 0 || array.stride(3) == 1, "contiguous segments");
  auto size = [&](int dim) { return int64_t(array.shape(dim)); };
  return {const_cast<uint8_t*>(array.data()),
          size(0),
          size(1),
          size(2),
          array.stride(0),
          array.stride(1),
          array.stride(2),
          format};
}

// Float32 or bfloat16 bits, as 32-bit or 16-bit integers. Missing leading dims have size 1.
template <class Array>
Dense dense(const Array& array) {
  const bool words = array.dtype() == nb::dtype<int32_t>();
  require((words || array.dtype() == nb::dtype<int16_t>()) && array.ndim() <= 5, "int32 or int16 in at most 5 dims");
  Dense result{
      static_cast<uint8_t*>(const_cast<void*>(array.data())), {1, 1, 1, 1, 1}, {}, words ? Format::F32 : Format::BF16};
  for (size_t dim = 0, to = 5 - array.ndim(); dim < array.ndim(); ++dim, ++to) {
    result.shape[to] = int64_t(array.shape(dim));
    result.strides[to] = array.stride(dim) * (words ? 4 : 2);
  }
  return result;
}

inline void require_alike(const Packed& out, const Packed& operand) {
  require(out.panels == operand.panels && out.rows == operand.rows, "operands with the result's panels and rows");
}

// Every `step`th entry from `first` is at least `low`, and below `end`.
inline void require_within(const Indices& table, int64_t low, int64_t end, size_t first = 0, size_t step = 1) {
  for (size_t i = first; i < table.size(); i += step)
    require(low <= table.data()[i] && table.data()[i] < end, "indices in range");
}

inline void require_size(const Indices& table, int64_t size) {
  require(int64_t(table.size()) == size, "one index row per job");
}

template <class Choice>
Choice choice(int value, Choice last) {
  require(0 <= value && value <= int(last), "a known operation");
  return Choice(value);
}

// None, True for RELU, or a table.
inline Activation activation(nb::handle given) {
  if (given.is_none() || given.is(nb::bool_(true))) return {!given.is_none(), nullptr};
  Table table;
  require(nb::try_cast(given, table, false), "a table of 65,536 words");
  return {false, table.data()};
}

}  // namespace meshtwin
