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

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("meshtwin's core needs ") + what);
}

inline int64_t within(int64_t value, int64_t lowest, int64_t highest) {
  require(lowest <= value && value <= highest, "numbers in range");
  return value;
}

template <class Choice>
Choice choice(int64_t value, Choice last) {
  return Choice(within(value, 0, int(last)));
}

// Any format that has segments of this size.
inline Format format_with(int64_t bytes) {
  for (Format format : {Format::F32, Format::BF16, Format::BF8, Format::BF4}) {
    if (segment_bytes(format) == bytes) return format;
  }
  throw std::invalid_argument("meshtwin's core needs segments of 128, 64, 34 or 18 bytes");
}

template <class Array>
Packed packed(const Array& array, Format format) {
  require(array.shape(3) == size_t(segment_bytes(format)), "segments of the format's size");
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

// Words, or bfloat16 bits as 16-bit integers. Missing leading dims have size 1.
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

// Python's buffer protocol, which takes a fraction of the time of nanobind's arrays.
class HeldBuffer {
 public:
  Py_buffer view{};

  HeldBuffer() = default;
  HeldBuffer(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(&view); }

  void hold(nb::handle array, int dims, int item_bytes) {
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
    require(view.ndim == dims && view.itemsize == item_bytes, "arrays of the right rank and type");
  }

  Packed packed() const {
    const Py_ssize_t *shape = view.shape, *strides = view.strides;
    require(view.len == 0 || strides[3] == 1, "contiguous segments");
    return {static_cast<uint8_t*>(view.buf),
            shape[0],
            shape[1],
            shape[2],
            strides[0],
            strides[1],
            strides[2],
            format_with(shape[3])};
  }
};

}  // namespace meshtwin
